"""A client that plays until a request fails."""

from sleeper import Sleeper

import stampede

env, client = Sleeper(), stampede.Client("http://127.0.0.1:8000", patience=300)
while True:
    observation, episode, terminated, truncated = env.reset()[0], client.start_episode(), False, False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, _ = env.step(client.get_action(episode, observation))
        client.log_returns(episode, reward)
    client.end_episode(episode, observation, terminated)
