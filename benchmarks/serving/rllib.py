"""The deployment of RLlib's own Ray Serve example, with its default network for CartPole, on loopback."""

import contextlib
import sys
import tempfile
import time

import gymnasium
from ray import serve
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.ray_serve.classes.cartpole_deployment import ServeRLlibRLModule

from stampede.service.launchers.on_ray import RayBackend
from stampede.signals import stop_requests

if __name__ == "__main__":
    env = gymnasium.make("CartPole-v1")
    module = DefaultPPOTorchRLModule(
        observation_space=env.observation_space, action_space=env.action_space, model_config=DefaultModelConfig()
    )
    with contextlib.ExitStack() as stack:
        stop, folder = stack.enter_context(stop_requests()), stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(RayBackend(stack).start())
        serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
        serve.run(ServeRLlibRLModule.bind(module.save_to_path(folder)))
        print("Serving", flush=True)
        while not stop.signal:
            time.sleep(0.1)
