"""XLM-RoBERTa and RoBERTa: BERT whose positions count from the padding token's id."""

from quantserve.models.describe.config import Config
from quantserve.models.describe.encoder import Encoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = tuple(
    family + head
    for family in ("XLMRoberta", "Roberta")
    for head in ("Model", "ForSequenceClassification", "ForMaskedLM")
)
MODEL_TYPES = ("xlm-roberta", "roberta")
IS_ENCODER = True


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    prefix = "roberta." if inventory.holds("roberta") else ""
    padding_id = config.size("pad_token_id", 1, least=0)
    encoder = Encoder(config=config, inventory=inventory, prefix=prefix, padding_id=padding_id)
    inventory.skip("lm_head")
    return encoder.model(dense="classifier.dense", classifier="classifier.out_proj")
