from quantserve_operator.model import Key
from quantserve_operator.served_names import Claimant, rightful_holder

OLD, YOUNG, STRANGER = Key("a", "old"), Key("a", "young"), Key("b", "stranger")
CLAIMANTS = {
    OLD: Claimant("2030-01", ["chat"]),
    STRANGER: Claimant("2030-02", ["chat"]),
    YOUNG: Claimant("2030-03", ["chat"]),
}


def test_a_free_name_goes_to_the_oldest():
    assert rightful_holder("chat", None, CLAIMANTS) == OLD


def test_an_older_model_cannot_take_a_name_by_adding_it_later():
    assert rightful_holder("chat", YOUNG, CLAIMANTS) == YOUNG


def test_a_name_given_up_stays_in_its_namespace():
    assert rightful_holder("chat", OLD, CLAIMANTS | {OLD: Claimant("2030-01", ["other"])}) == YOUNG
    assert rightful_holder("chat", OLD, {STRANGER: CLAIMANTS[STRANGER]}) == OLD
