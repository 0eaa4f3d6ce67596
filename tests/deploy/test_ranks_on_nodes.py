"""The learner's ranks on separate nodes."""

from tests.deploy.test_nodes import PPO, nodes, pytestmark  # noqa: F401


def test_ranks_leave_a_draining_node_and_outlive_a_lost_one(nodes):  # noqa: F811
    def await_ranks_on(workers):
        """Returns the node of rank 1."""

        def addresses():
            learner = nodes.run.roles["learner"]
            found = [rank["node"] for rank in learner["ranks"]]
            return learner["ready"] and set(found) <= {worker.address for worker in workers} and found

        first, second = nodes.wait_until(addresses)
        nodes.wait_for_learning()
        assert first != second or len(workers) < 3
        return next(worker for worker in workers if worker.address == second)

    workers = [nodes.add_worker() for _ in range(3)]
    nodes.train(f"{PPO} actors.count=1 learner.count=2 checkpoint.every_seconds=1", workers=3)
    workers.remove(drained := await_ranks_on(workers))
    drained.terminate()
    workers.remove(lost := await_ranks_on(workers))
    assert nodes.run.column("restarts/learner")[-1] == 0
    lost.kill()
    await_ranks_on(workers)
    nodes.trainer.stop()
    assert (nodes.run.summary["status"], nodes.run.column("restarts/learner")[-1]) == ("stopped", 1)
