import asyncio

from quantserve_operator.model import Key
from quantserve_operator.workqueue import WorkQueue

KEY = Key("team", "chat")


def test_wakes_during_a_pass_make_one_more_and_a_failure_is_retried():
    async def scenario():
        queue, log, done = WorkQueue(), [], asyncio.Event()

        async def reconcile(key):
            log.append("begin")
            if len(log) == 1:
                queue.wake(key)
                queue.wake(key)
            await asyncio.sleep(0.01)
            log.append("end")
            if len(log) == 4:
                raise TimeoutError
            if len(log) == 6:
                done.set()

        workers = [asyncio.create_task(queue.work(reconcile)) for _ in range(3)]
        queue.wake(KEY)
        async with asyncio.timeout(30):
            await done.wait()
        for worker in workers:
            worker.cancel()
        return log

    assert asyncio.run(scenario()) == ["begin", "end"] * 3
