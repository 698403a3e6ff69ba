"""BERT: an encoder with learned positions, and a LayerNorm after each sum. It embeds, or scores a pair of texts."""

from quantserve.models.describe.config import Config
from quantserve.models.describe.encoder import Encoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.model import ModelSpec

NAMES = ("BertModel", "BertForSequenceClassification", "BertForMaskedLM", "BertForPreTraining")
MODEL_TYPES = ("bert",)
IS_ENCODER = True


def describe(config: Config, inventory: Inventory) -> ModelSpec:
    encoder = Encoder(config=config, inventory=inventory, prefix="bert." if inventory.holds("bert") else "")
    inventory.skip("cls")  # the heads of its pretraining
    return encoder.model(dense=f"{encoder.prefix}pooler.dense", classifier="classifier")
