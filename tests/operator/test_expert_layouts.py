"""The real `inspect` judges a QuantModel's layout of experts, and `serve` can run what the operator makes of it."""

import json

import pytest
import typer
from typer.testing import CliRunner

from quantserve.cli.inspect import inspect
from quantserve_operator.builders.command import inspect_command, serve_command
from quantserve_operator.decision.inspection import pin
from quantserve_operator.spec import SpecError
from tests.support.fixtures import TINY
from tests.support.operator import model, settings
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """3 experts, of 9 MiB in all, and 4 heads."""
    folder = tmp_path_factory.mktemp("experts")
    save_tiny_model(folder, "qwen3_moe", num_experts=3, num_experts_per_tok=1, moe_intermediate_size=2048)
    return folder


@pytest.fixture
def inspected(tmp_path):
    app = typer.Typer()
    app.command()(inspect)

    def inspected(command):
        log = tmp_path / "termination-log"
        CliRunner().invoke(app, command[2:], env={"QUANTSERVE_TERMINATION_LOG": str(log)})
        return json.loads(log.read_text())

    return inspected


def deployed(folder, inspected, memory=None, **parallelism):
    quant_model = model(
        model=f"file://{folder}",
        accelerator={"type": "CPU", "memory": memory},
        engine={"maxModelLen": 16, "maxNumSeqs": 1},
        parallelism=parallelism,
    )
    revision = pin(quant_model, inspected(inspect_command(quant_model.template)), settings(), one_node=False)
    return revision, serve_command(quant_model.key, revision)


@pytest.mark.parametrize(("by_expert", "layout"), [(None, (4, 1)), (False, (4, 1)), (True, (3, 2))])
def test_the_chosen_layout_fits_and_honours_the_experts(experts, inspected, by_expert, layout):
    revision, command = deployed(experts, inspected, "3Mi", experts=by_expert)
    assert (revision.tensor, revision.pipeline) == layout
    assert inspected([*command, "--device-memory=3Mi"])["ok"]


def test_more_ranks_than_experts_are_refused(experts, inspected):
    with pytest.raises(SpecError, match="is 4, but there are only 3 experts to share"):
        deployed(experts, inspected, tensor=4, experts=True)
    assert deployed(experts, inspected, tensor=4)[0].tensor == 4


def test_a_model_without_experts_gets_a_warning(inspected):
    assert "has no experts. Leave it out." in deployed(TINY / "base", inspected, experts=True)[0].warnings
    assert "experts" not in deployed(TINY / "base", inspected)[0].warnings
