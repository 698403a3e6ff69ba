from quantserve_operator.scaling import Demand, Scaler
from quantserve_operator.spec import Autoscaling


def scaler(replicas=0, minimum=0):
    return Scaler(Autoscaling(min_replicas=minimum, max_replicas=4, target_in_flight=10, idle_seconds=60), replicas, 0)


def sizes(scaler, demands):
    found = []
    for now, demand in demands.items():
        scaler.observe(demand, now)
        found.append(scaler.replicas(now))
    return found


def test_up_at_once_and_down_after_the_idle_time():
    demands = {0: Demand(), 1: Demand(1, 0), 2: Demand(999, 0), 30: Demand(11, 0), 63: Demand(0, 1), 91: Demand(0, 29)}
    assert sizes(scaler(), demands | {123: Demand(0, 61)}) == [0, 1, 4, 4, 2, 1, 0]


def test_a_request_between_two_looks_keeps_the_model_awake():
    assert sizes(scaler(1), {59: Demand(0, 0.5), 118: Demand(0, 59.5), 119: Demand(0, 60.5)}) == [1, 1, 0]


def test_a_new_operator_keeps_the_size_for_the_idle_time_and_then_the_minimum():
    assert sizes(scaler(3, minimum=1), {59: Demand(), 61: Demand()}) == [3, 1]


def test_gateways_add_up():
    assert Demand(2, 0) + Demand(3, 0) + Demand(0, 9) == Demand(5, 0)
