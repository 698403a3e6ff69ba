"""The grouped matmul alone, with the choices given, against the reference."""

from dataclasses import replace

import pytest
import torch

from quantserve_kernels.cuda import TritonOps, grouped
from quantserve_kernels.grouped import Member
from quantserve_kernels.ops import Declined, Unusable
from quantserve_kernels.reference import ReferenceOps
from quantserve_kernels.weight import Codes
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import (
    BLOCK_SCHEMES,
    KINDS,
    ODD_WIDTHS,
    Scheme,
    act_order,
    random_choices,
    random_matrix,
    whole_members,
)


class Case:
    """A group, choices among `matrices`, and the right answer for the pairs that the group serves."""

    def __init__(self, ops, members, shape, chosen, matrices, *, input_for_each_pair=False):
        members = list(members)
        chosen = torch.as_tensor(chosen, dtype=torch.int32, device=ops.device)
        self.ops, self.group, self.grouping = ops, ops.pack_group(members, shape), ops.group_choices(chosen, matrices)
        self.served = torch.isin(chosen.flatten().cpu(), torch.tensor([member.index for member in members]))
        self.x = strided(ops, chosen.numel() if input_for_each_pair else len(chosen), shape[1])
        if input_for_each_pair:
            self.x[~self.served] = torch.nan
        reference = ReferenceOps(ops.device, torch.float32)
        group, grouping = reference.pack_group(members, shape), reference.group_choices(chosen, matrices)
        self.expected = reference.grouped_linear(self.x.float(), group, grouping)

    def check(self, out=None):
        out = self.ops.grouped_linear(self.x, self.group, self.grouping) if out is None else out
        assert_near(out[self.served], self.expected[self.served])
        assert out[~self.served].isnan().all()

    def run(self, tile, splits):
        ops, (bank,), out = self.ops, self.group.banks, self.ops.empty(*self.expected.shape)
        grouped.multiply(ops.gpu, self.x, bank, self.grouping, out, tile, splits, ops.methods.arrivals)
        return out


def members_of(name, count, shape, first=0, device="cpu"):
    return list(whole_members((random_matrix(KINDS[name], *shape, device) for _ in range(count)), first))


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_with_ragged_edges(each_ops, name):
    case = Case(each_ops, members_of(name, 3, (23, 200)), (23, 200), [[2, 0], [-1, -1], [0, 2]], 3)
    case.check()
    assert len(case.group.banks) == 1


def test_a_share_of_the_experts_with_biases_and_an_input_for_each_pair(ops):
    first, _, third, fourth = members_of("mxfp4", 4, (135, 128), first=2)
    members = [first, *(replace(member, bias=torch.randn(135, device=ops.device)) for member in (third, fourth))]
    Case(ops, members, (135, 128), [[0, 5], [3, 2], [4, 6], [1, 5]], 7, input_for_each_pair=True).check()


def biased_members(ops, name, count, shape):
    members = members_of(name, count, shape, device=ops.device)
    return [replace(member, bias=torch.randn(shape[0], device=ops.device)) for member in members]


@pytest.mark.parametrize(("name", "columns"), ODD_WIDTHS)
def test_real_widths_that_are_not_whole_steps(ops, name, columns):
    Case(ops, biased_members(ops, name, 2, (16, columns)), (16, columns), [[1]], 2).check()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width"), ODD_WIDTHS)
def test_real_widths_in_every_tile(ops, name, width):
    members = biased_members(ops, name, 8, (width, width))
    assert_every_tile_agrees(Case(ops, members, (width, width), random_choices(200, 8, 4, "cpu"), 8), 2)


@pytest.mark.parametrize("columns", [384, 200], ids=["whole", "sharded"])
@pytest.mark.parametrize("input_for_each_pair", [False, True])
def test_each_expert_has_its_own_column_order_and_width(ops, columns, input_for_each_pair):
    weights = [act_order(random_matrix(KINDS["int4-g64-asym"], 16, 384), columns) for _ in range(2)]
    weights.append(replace(weights[0], group_index=torch.randperm(columns) // 64))  # needs less padding
    members, chosen = whole_members(weights, first=1), [[3, 1], [0, 2], [4, 3]]
    case = Case(ops, members, (16, columns), chosen, 5, input_for_each_pair=input_for_each_pair)
    case.check()
    (bank,) = case.group.banks
    assert len(bank.entries[:, 0].unique()) == (1 if columns == 384 else 2)


def test_members_differ_in_format_within_a_matrix_too(ops):
    def member(index, first_output, rows, scheme, change=lambda weight: weight):
        return Member(index=index, first_output=first_output, weight=change(random_matrix(scheme, rows, 256)))

    members = [
        member(0, 0, 40, KINDS["int4-g32"]),
        member(1, 0, 20, KINDS["int4"], act_order),
        member(1, 20, 20, KINDS["int4"], act_order),
        member(2, 0, 20, KINDS["nf4"]),
        member(2, 20, 20, None),
        member(3, 0, 20, KINDS["nf4"], lambda weight: replace(weight, table=-weight.table)),
        member(3, 20, 20, KINDS["fp8"]),
        member(4, 0, 40, Scheme(Codes.INTEGER, 4, 64)),  # the first one's form, with half as many groups
    ]
    case = Case(ops, members, (40, 256), [[4, 1, 2], [3, 0, 4]], 5)
    case.check()
    assert len(case.group.banks) == len(members) - 1


def test_offsets_and_high_bits_keep_to_banks_of_their_own(ops):
    schemes = [KINDS["int4-g64-asym"], *(BLOCK_SCHEMES[name] for name in ("q4_k", "q4_k", "q6_k", "q6_k"))]
    members = whole_members(random_matrix(scheme, 23, 160) for scheme in schemes)
    case = Case(ops, members, (23, 160), [[2, 4]], 5)
    case.check()
    assert len(case.group.banks) == 3


def assert_every_tile_agrees(case, splits):
    for tile in grouped.tiles(case.ops.gpu, case.group.banks[0].form):
        first = case.run(tile, splits)
        case.check(first)
        assert torch.equal(first, case.run(tile, splits))


def test_every_tile_agrees_and_repeats_when_one_expert_has_most_pairs(ops):
    chosen = [[1]] * 129 + [[0], [3]]
    assert_every_tile_agrees(Case(ops, members_of("int4-g32", 4, (16, 128)), (16, 128), chosen, 4), 1)


def test_split_inputs_agree_and_repeat(ops):
    case = Case(ops, members_of("unquantized", 2, (135, 640)), (135, 640), [[1, 0]], 2)
    tile = grouped.tiles(ops.gpu, case.group.banks[0].form)[0]
    first = case.run(tile, 4)  # the last split has no steps
    case.check(first)
    assert torch.equal(first, case.run(tile, 4))
    assert not ops.methods.arrivals.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_no_race_shows_when_the_gpu_is_full(ops, name):
    members = members_of(name, 32, (1536, 2048), device=ops.device)
    for tokens, splits in (1, 8), (4, 2), (700, 1):
        assert_every_tile_agrees(Case(ops, members, (1536, 2048), random_choices(tokens, 32, 8, "cpu"), 32), splits)


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (80, torch.bfloat16)])
def test_other_chips(ops, capability, dtype):
    if capability > ops.gpu.capability:
        pytest.skip(f"{ops.gpu.name} has no bfloat16")
    ops = TritonOps(ops.device, dtype, replace(ops.gpu, capability=capability))
    for name in "int4", "unquantized":
        Case(ops, members_of(name, 2, (16, 128)), (16, 128), [[1], [0], [1]], 2).check()


def test_tiles_grow_with_the_pairs_an_expert_and_only_small_steps_are_split(ops):
    ops = TritonOps(ops.device, torch.float16, replace(ops.gpu, capability=90, processors=132))
    (bank,) = ops.pack_group(members_of("int4", 16, (256, 2048)), (256, 2048)).banks

    def choose(tokens):
        grouping = ReferenceOps(ops.device, ops.dtype).group_choices(random_choices(tokens, 16, 2, ops.device), 16)
        tile, splits = ops.bank_selector.choose(bank, grouping)
        return tile.rows, splits

    assert [choose(tokens) for tokens in (1, 8, 256, 4096)] == [(16, 8), (16, 8), (64, 1), (128, 1)]


def test_a_tile_that_fails_its_check_is_dropped(ops, monkeypatch, caplog):
    ops = TritonOps(ops.device, torch.float16, replace(ops.gpu, capability=80))
    members = [
        replace(member, bias=torch.ones(16, device=ops.device)) for member in members_of("int4", 2, (16, 128), 1)
    ]
    case, multiply, broken = Case(ops, members, (16, 128), [[2, 1]], 3), grouped.multiply, {16}

    def faulty(gpu, x, bank, grouping, out, tile, *rest):
        multiply(gpu, x * 1.1 if tile.rows in broken else x, bank, grouping, out, tile, *rest)

    monkeypatch.setattr(grouped, "multiply", faulty)
    ops.bank_selector.check()
    (warning,) = caplog.messages
    assert "grouped tile 16" in warning and "differs from the reference" in warning
    case.check()
    broken.add(64)
    with pytest.raises(Unusable, match="--kernels reference"):
        ops.bank_selector.check()


def test_a_group_is_about_as_small_as_its_members(ops):
    members = members_of("int4", 4, (64, 1024))
    assert ops.pack_group(members, (64, 1024)).nbytes <= 1.01 * 4 * ops.pack(members[0].weight).nbytes


def test_what_does_not_fit_is_refused(ops):
    with pytest.raises(Declined, match="8-bit lookup"):
        ops.pack_group(whole_members([random_matrix(Scheme(Codes.LOOKUP, 8, 32), 16, 32)]), (16, 32))
    members = members_of("int4", 3, (16, 128))
    with pytest.raises(ValueError, match="does not fit a group"):
        ops.pack_group(members, (15, 128))
    group, chosen = ops.pack_group(members, (16, 128)), random_choices(2, 2, 2, ops.device)
    with pytest.raises(ValueError, match="among 2 matrices"):
        ops.grouped_linear(ops.empty(2, 128), group, ops.group_choices(chosen, 2))
    with pytest.raises(ValueError, match="do not fit 4 pairs"):
        ops.grouped_linear(ops.empty(3, 128), group, ops.group_choices(chosen, 3))
