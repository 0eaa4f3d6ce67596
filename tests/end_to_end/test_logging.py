from tests.end_to_end.commands import QUIET, needs_ray_start

WARNING_WRAPPER = """
import logging, os, gymnasium

class Warns(gymnasium.Wrapper):
    def step(self, action):
        if "RAY_RAYLET_PID" in os.environ:
            logging.getLogger("stampede.mine").warning("process %d steps", os.getpid(), extra={"topic": "steps"})
        return super().step(action)
"""


@needs_ray_start
def test_what_the_actors_on_ray_log_is_printed_once_by_the_driver(commands, ray_head):
    (commands.folder / "warning.py").write_text(WARNING_WRAPPER)
    words = "ppo-cartpole env.wrappers=[warning:Warns] actors.count=2 actors.chunk=8 run.steps=300 eval.episodes=0"
    output = commands.train(f"{words} run.target_return=null {QUIET}", **ray_head)
    (line,) = [line for line in output.splitlines() if line.endswith(" steps")]
    assert line.startswith("Warning: process")
