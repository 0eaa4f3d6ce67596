import asyncio
import gc
import itertools
import json
import re
import shutil
import signal
import socket
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from unittest import mock

import jsonschema
import numpy as np
import openapi_spec_validator
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import stampede
from stampede.envs.spaces.columns import Columns
from stampede.envs.spec import Spec
from stampede.errors import BadInput, RunFailure
from stampede.policies.decider import Decider
from stampede.service.config.load import load_config
from stampede.service.files.storage import Storage
from stampede.service.serving.episodes import Episodes
from stampede.service.serving.messages import Act, End, ObservationReader, Reward, Start
from stampede.service.serving.metrics import Metrics
from stampede.service.serving.served import Served, Version
from tests import envs
from tests.end_to_end.commands import ROOT, STAMPEDE, Commands, marked_processes
from tests.games import Nim, Unequal
from tests.jobs import Jobs, jobs_task
from tests.serving.servers import call, policy_file, served, wait_until

FIXTURES = ROOT / "tests" / "fixtures"
MEMORY = {"model__memory": "gru", "model__memory_size": 8, "algorithm__sequence": 4}
SEEN = [0.5, 0.25]
KINDS = {
    "masks in the info": ("dqn", "Masked", {"where": "info"}, {}),
    "masks in the observation, and memory": ("ppo", "Masked", {"multi": True}, MEMORY),
    "nested and stacked": ("ppo", "Sampled", {"observations": "nested", "actions": "matrix"}, {"env__frame_stack": 3}),
    "pictures": ("sac", "Sampled", {"observations": "gray", "actions": "lopsided"}, {}),
    "nested actions": ("ppo", "Sampled", {"observations": "discrete", "actions": "nested_actions"}, {}),
}


@pytest.fixture(autouse=True)
def nested_actions(monkeypatch):
    parts = {"gear": spaces.Discrete(3, start=-1), "arm": spaces.Tuple([spaces.Box(2, 5, (2,)), spaces.MultiBinary(2)])}
    monkeypatch.setitem(envs.SPACES, "nested_actions", spaces.Dict(parts))
    monkeypatch.delenv("STAMPEDE_TOKEN", raising=False)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return policy_file(tmp_path_factory.mktemp("policy"), "dqn", "Masked", {"where": "info"})


@pytest.fixture(scope="module")
def url(masked):
    with served(masked) as client:
        yield client.url


def asking(**changes):
    return {"observation": SEEN, "info": {"action_mask": [1, 1, 0, 1]}, "step": 0} | changes


def play_beside_a_player(client, env, player, seed):
    (observation, info), episode, ended = env.reset(seed=seed), client.start_episode(), False
    while not ended:
        answer, expected = client.decide(episode, observation, info, value=True), player.decide(observation, info)
        assert env.action_space.contains(answer["action"])
        assert np.allclose(
            *(spaces.flatten(env.action_space, a) for a in (answer["action"], expected.action)), atol=1e-4
        )
        assert answer["value"] == pytest.approx(expected.value, abs=1e-4) and answer["probability"] == 1
        observation, reward, ended, _, info = env.step(answer["action"])
        client.log_returns(episode, reward)
    client.end_episode(episode, observation, terminated=True, info=info)


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_side_by_side_get_what_a_player_gives_each_alone(tmp_path, kind):
    preset, name, kwargs, overrides = KINDS[kind]
    file = policy_file(tmp_path, preset, name, kwargs, **overrides)
    plays = [(getattr(envs, name)(**kwargs), stampede.load_policy(file), seed) for seed in range(6)]
    with served(file) as client, ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda play: play_beside_a_player(client, *play), plays))
        described = call(client.url, "/openapi.json", method="GET")[1]
    openapi_spec_validator.validate(described)
    body = described["paths"]["/episodes/{episode}/action"]["post"]["requestBody"]["content"]["application/json"]
    observation = json.dumps(plays[0][0].reset()[0], default=lambda array: array.tolist())
    jsonschema.validate({"observation": json.loads(observation)}, body["schema"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"observation": [1e9]}, body["schema"])


@pytest.mark.parametrize("form", ["sequence", "stacked", "records"])
def test_sets_of_rows_are_lists_and_only_rows_that_are_present_are_drawn(tmp_path, form):
    file, env = policy_file(tmp_path, env=None, **jobs_task(form=form)), Jobs(form=form)
    with served(file) as client:
        play_beside_a_player(client, env, stampede.load_policy(file), 0)
        observation = json.loads(json.dumps(env.reset()[0], default=lambda array: array.tolist()))
        jsonschema.validate(observation, client.policy()["observation"])
    rows = observation if form == "sequence" else observation["jobs"]
    with served(file, explore=1) as client:
        del rows[2:]
        answers = [client.decide(client.start_episode(), observation) for _ in range(30)]
        rows *= 50
        with pytest.raises(BadInput, match="takes at most"):
            client.get_action(client.start_episode(), observation)
    assert {(answer["action"], round(answer["probability"], 4)) for answer in answers} == {(0, 0.5), (1, 0.5)}


def test_an_action_has_the_types_of_its_space(tmp_path):
    with served(file := policy_file(tmp_path, kwargs={"actions": "nested_actions"})) as client:
        observation = envs.Sampled().reset(seed=0)[0]
        action = client.get_action(client.start_episode(), observation)
    expected = stampede.load_policy(file).act(observation)
    assert data_equivalence(action, expected | {"gear": int(expected["gear"])})


def test_the_client_sends_only_what_the_policy_reads(tmp_path):
    with served(policy_file(tmp_path, kwargs={"observations": "nested"}, env__observation_keys=["z"])) as client:
        assert client.get_action(client.start_episode(), {"z": 1, "eye": np.zeros(10**6)}, {"log": object()}) in range(
            -1, 2
        )


def test_a_team_has_an_episode_for_each_agent(tmp_path):
    file = policy_file(tmp_path, "mappo-spread", "Relay", {"continuous": True}, model__agents="separate")
    observations = {agent: [1.0] for agent in ("early", "steady", "late")}
    with served(file) as client:
        for agent, expected in stampede.load_policy(file).act(observations).items():
            episode = client.start_episode()
            assert client.get_action(episode, [1.0], agent=agent) == pytest.approx(expected)
        with pytest.raises(BadInput, match="another agent's"):
            client.get_action(episode, [1.0], agent="early")
        with pytest.raises(BadInput, match="Did you mean late"):
            client.get_action(episode, [1.0], agent="lat")


def test_an_agent_of_an_unequal_team_is_served_in_its_own_spaces(tmp_path):
    file, observations = policy_file(tmp_path, env=None, env__factory="tests.games:Unequal"), Unequal().reset(seed=0)
    with pytest.raises(BadInput, match=r"--agent .*picker"), served(file):
        pass
    expected = stampede.load_policy(file).act(*observations)
    for agent in expected:
        with served(file, agent=agent) as client:
            action = client.get_action(client.start_episode(), *(each[agent] for each in observations))
        flat = [spaces.flatten(Unequal().action_space(agent), each) for each in (action, expected[agent])]
        assert np.allclose(*flat, atol=1e-5)


def test_the_players_of_a_game_take_turns_in_episodes_of_their_own(tmp_path):
    file, game = policy_file(tmp_path, "ppo-self-play", None, env__factory="tests.games:Nim"), Nim()
    game.reset(seed=0)
    with served(file) as client:
        player, episodes = stampede.load_policy(file), {agent: client.start_episode() for agent in game.agents}
        for agent in game.agent_iter():
            observation, _, ended, _, info = game.last()
            if ended:
                break
            game.step(action := client.get_action(episodes[agent], observation, info, agent))
            assert action == player.act({agent: observation}, {agent: info})[agent]
    assert all(episode.steps for episode in episodes.values())


def test_a_policy_from_a_table_takes_rows_by_name():
    player = stampede.load_policy(run := FIXTURES / "table-run-2")
    columns = player.policy.spec.columns
    row = {name: columns.categories.get(name, [1.5])[0] for name in columns.observations}
    with served(run) as client:
        assert client.get_action(client.start_episode(), row) == player.act(row)
        assert list(client.policy()["observation"]["properties"]) == columns.observations
        own = {name.upper(): Decimal("1.5") if value == 1.5 else value for name, value in row.items()}
        whole = pd.Series(own | {"date": pd.Timestamp("2024-01-01"), "notes": "private" * 100_000})
        assert client.get_action(client.start_episode(), whole) == player.act(row)
        with pytest.raises(BadInput, match="has no column"):
            client.get_action(client.start_episode(), {"other": 1})


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"observation": [0.5', 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        (b'{"observation": ' + b"[" * 5000 + b"]" * 5000 + b"}", 400, "recursion limit"),
        (b" " * 100_000, 413, "at most 65,920 bytes"),
        ([], 422, "should be an object"),
        ({"step": 0}, 422, "observation: Field required"),
        (asking(obs=1), 422, "The keys are observation"),
        (asking(step=-1), 422, "step"),
        (asking(observation=[0.5]), 422, r"shape \(1,\) instead of \(2,\)"),
        (asking(observation=[0.5, [1]]), 422, "does not fit"),
        (asking(observation=["0.5", "0.5"]), 422, "only numbers"),
        (asking(observation=[0.5, None]), 422, "only numbers"),
        (asking(observation=[0.5, float("nan")]), 422, "NaN or infinite"),
        (asking(observation=[0.5, 1e300]), 422, "NaN or infinite"),
        (asking(observation=[0.5, 1.5]), 422, "1.5, outside its bounds of 0 to 1"),
        (asking(observation=[SEEN] * 2, info=None), 422, "not a batch"),
        (asking(info=None), 422, "action_mask is missing"),
        (asking(info={"action_mask": [0] * 4}), 422, "allows no action"),
        (asking(info={"action_mask": ["0"] * 4}), 422, "only 0 and 1"),
        (asking(info={"action_mask": [1]}), 422, "action_mask has shape"),
        (asking(agent="me"), 422, "no team"),
        (asking(step=None), 404, "no episode"),
        (asking(reward=1.0), 409, "A reward follows its decision"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(url, body, status, words, names=itertools.count()):  # noqa: B008
    name = f"bad{next(names)}"
    answer = call(url, f"/episodes/{name}/action", body)
    assert answer[0] == status and re.search(words, answer[1]["error"]), answer
    assert call(url, f"/episodes/{name}/action", asking())[1]["step"] == 0


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["x", "action_mask", "0"]), inner),
)


@given(JSON, JSON, st.booleans())
def test_any_json_is_read_or_refused(observation, mask, in_observation):
    box, actions = spaces.Box(0, 1, (2,)), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])
    reader = ObservationReader(
        Spec(spaces.Dict(x=box, action_mask=spaces.MultiBinary(4)) if in_observation else box, actions, True)
    )
    for seen in (observation, SEEN):
        try:
            body = {"x": seen, "action_mask": mask} if in_observation else seen
            observed = reader.observed(Act(observation=body, info={"action_mask": mask}))
        except BadInput:
            continue
        assert observed["action_mask"].reshape(2, 2).any(1).all()


def test_wrong_paths_and_names(url):
    assert call(url, "/act")[0] == 404 and call(url, "/episodes", method="GET")[0] == 405
    assert call(url, "/episodes/=cmd/action", asking())[0] == 422
    assert call(url, "/episodes", b'\xef\xbb\xbf{"episode": "mine"}') == (200, {"episode": "mine"})


def test_headers_without_an_end_are_cut_off(url):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 10) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nNote: ".ljust(2**16 + 1, b"a"))
        assert connection.makefile("rb").read().endswith(b"at most 65,536 bytes.")


def test_bounds_can_be_lifted(masked):
    with served(masked, bounds=False) as client:
        assert call(client.url, "/episodes/a/action", asking(observation=[7, 7]))[0] == 200


def test_without_a_token_no_browser_is_answered(url):
    assert call(url, "/episodes", Origin="https://example.test")[0] == 403
    assert call(url, "/episodes", Host="example.test:8000")[0] == 403
    assert call(url, "/episodes", Host="[::1]:8000")[0] == 200


def test_a_token_guards_all_but_the_health_check(masked, monkeypatch):
    with pytest.raises(BadInput, match="set STAMPEDE_TOKEN"), served(masked, host="0.0.0.0"):
        pass
    monkeypatch.setenv("STAMPEDE_TOKEN", "open-sesame\n")
    with served(masked) as client:
        assert client.start_episode() and call(client.url, "/health", method="GET") == (200, {"status": "ok"})
        for method, path in [("POST", "/episodes"), ("PUT", "/policy"), ("GET", "/policy"), ("GET", "/metrics")]:
            assert call(client.url, path, method=method)[0] == 401
        with pytest.raises(BadInput, match="STAMPEDE_TOKEN"):
            stampede.Client(client.url, token="open-sesam").start_episode()


def test_a_port_that_is_taken_and_a_server_that_is_gone(masked):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        with pytest.raises(BadInput, match=f"Cannot listen on port {port}"), stampede.serving(masked, port=port):
            pass
        with pytest.raises(RunFailure, match="Cannot reach"):
            stampede.Client(f"127.0.0.1:{port}", patience=0.1).start_episode()


def test_the_version_changes_and_comes_back_under_load(tmp_path):
    files = [policy_file(tmp_path, preset, kwargs={"actions": "lopsided"}) for preset in ("ppo", "sac")]
    observation, answers, enough = envs.Sampled().reset(seed=0)[0], [], threading.Event()
    with served(files[0]) as client, ThreadPoolExecutor(3) as threads:

        def play():
            episode = client.start_episode()
            while not enough.is_set():
                answers.append(client.decide(episode, observation))

        first, playing = client.policy()["version"], [threads.submit(play) for _ in range(3)]
        try:
            second = client.change_policy(files[1])
            assert client.decide(client.start_episode(), observation)["version"] == second != first
            with pytest.raises(BadInput, match="The spaces differ"):
                client.change_policy(policy_file(tmp_path, kwargs={"actions": "matrix"}))
            with pytest.raises(BadInput, match="Cannot read"):
                client.change_policy(tmp_path / "none.safetensors")
            expected = {
                version: stampede.load_policy(f).act(observation)
                for version, f in zip((first, second), files, strict=True)
            }
            files[0].unlink()
            assert client.change_policy(first) == first == client.decide(client.start_episode(), observation)["version"]
        finally:
            enough.set()
        assert [each.result() for each in playing] == [None] * 3
        assert [each["version"] for each in client.policy()["earlier"]] == [second]
        metrics = call(client.url, "/metrics", method="GET")[1]
    assert {answer["version"] for answer in answers} == {first, second}
    assert all(np.allclose(answer["action"], expected[answer["version"]], atol=1e-4) for answer in answers)
    assert sum(map(float, re.findall(r"stampede_decisions_total\S+ (\S+)", metrics))) == len(answers) + 2
    assert f'stampede_policy_info{{version="{first}"}} 1' in metrics


def test_a_request_cannot_name_a_policy_from_elsewhere(url, masked, tmp_path):
    copy = shutil.copy(masked, tmp_path)
    for source in (
        copy,
        f"{masked.parent}/../{tmp_path.name}/{masked.name}",
        f"file://{masked}",
        "memory://a.safetensors",
    ):
        assert call(url, "/policy", {"source": source}, "PUT")[0] == 403
    assert call(url, "/policy", {"source": str(masked)}, "PUT")[0] == 200


def test_a_server_follows_its_source_but_keeps_a_change_back_and_reads_only_what_is_new(tmp_path, caplog):
    file, newer = (policy_file(tmp_path, seed=seed) for seed in range(2))
    with served(file, follow=0.01) as client:
        first = client.policy()["version"]
        file.write_bytes(b"half a copy")
        wait_until(lambda: "stays at version" in caplog.text)
        newer.replace(file)
        wait_until(lambda: client.policy()["version"] != first)
        client.change_policy(first)
        with mock.patch.object(Storage, "read", autospec=True, side_effect=Storage.read) as read:
            file.touch()
            wait_until(lambda: read.called)
            time.sleep(0.3)
        assert (client.policy()["version"], read.call_count) == (first, 1)


@pytest.mark.thorough
def test_replicas_on_ray_serve_decide_change_their_version_and_may_die(tmp_path):
    files, commands = (
        [policy_file(tmp_path, "ppo", "Masked", seed=seed, **MEMORY) for seed in range(2)],
        Commands(tmp_path),
    )
    server = commands.start([*STAMPEDE, "serve", str(files[0]), "--port", "0", "--replicas", "2"])
    try:
        client = stampede.Client(
            next(url[0] for line in server.stdout if (url := re.search(r"http://[\d.:]+\d", line)))
        )
        for file in files:
            client.change_policy(file)
            play_beside_a_player(client, envs.Masked(), stampede.load_policy(file), 0)
        replicas = [each for each in marked_processes(commands.mark) if "ServeReplica" in each.cmdline()[0]]
        assert len(replicas) == 2
        replicas[0].kill()
        for seed in range(4):
            play_beside_a_player(client, envs.Masked(), stampede.load_policy(files[1]), seed)
    finally:
        server.send_signal(signal.SIGTERM)
    commands.finish(server)
    wait_until(lambda: not marked_processes(commands.mark))


def test_an_episode_with_memory_ends_under_the_version_that_it_began_with(tmp_path):
    old, new = (policy_file(tmp_path, seed=seed, **MEMORY) for seed in range(2))
    observation, player = envs.Sampled().reset(seed=0)[0], stampede.load_policy(old)
    with served(old, episodes=2) as client:
        first = client.decide(episode := client.start_episode(), observation)["version"]
        second, _ = client.change_policy(new), player.act(observation)
        answer = client.decide(episode, observation, value=True)
        assert (answer["version"], answer["value"]) == (first, pytest.approx(player.decide(observation).value))
        assert [client.decide(client.start_episode(), observation)["version"] for _ in range(2)] == [second] * 2
        with pytest.raises(BadInput, match="longest silent of more than 2"):  # and it is not played without its memory
            client.decide(episode, observation)


def test_a_client_goes_on_through_a_restart_if_the_policy_remembers_nothing(masked):
    with served(masked) as client:
        client.get_action(episode := client.start_episode(), SEEN, asking()["info"])
        port = int(client.url.rpartition(":")[2])
        other = stampede.Client(client.url)
        other.policy()
    with stampede.serving(masked, port=port):
        assert other.decide(episode, SEEN, asking()["info"])["step"] == 1


@pytest.mark.parametrize("as_name", [str, lambda episode: episode], ids=["by a plain name", "as it was started"])
def test_a_request_whose_answer_is_lost_counts_once(url, monkeypatch, as_name):
    client, tries = stampede.Client(url), itertools.count()
    exchange = client._exchange

    def lose_every_other(*request):
        answer = exchange(*request)
        if next(tries) % 2 == 0:
            raise ConnectionResetError
        return answer

    def rewards():
        return float(re.search(r"stampede_rewards_sum (\S+)", call(url, "/metrics", method="GET")[1])[1])

    monkeypatch.setattr(client, "_exchange", lose_every_other)
    episode, before = as_name(client.start_episode()), rewards()
    for step in range(3):
        assert client.decide(episode, SEEN, asking()["info"])["step"] == step
        client.log_returns(episode, np.float32(2))
    client.end_episode(episode, SEEN)
    assert rewards() == before + 6


class ListLog(list):
    full = False

    async def write(self, event, observed):
        if self.full and event.kind == "decision":
            raise OSError("No space left on device")
        self.append(event._replace(observation=observed))


def episodes_of(file, log=None, capacity=100, explore=0.0):
    served = Served(Version.open(file, "best", False, explore, False), Metrics())
    return Episodes(ObservationReader(served.spec), served, log, capacity)


def test_each_event_is_logged_once_however_often_it_is_sent(masked):
    episodes = episodes_of(masked, log := ListLog(), explore=0.5)

    async def play():
        await episodes.start(Start(episode="a"))
        first, again = await asyncio.gather(*(episodes.act("a", Act(**asking())) for _ in range(2)))
        assert first == again
        with pytest.raises(BadInput, match="at step 1, not 0"):
            await episodes.act("a", Act(**asking(observation=[0, 0])))
        log.full = True
        with pytest.raises(BadInput, match="No space left"):
            await episodes.act("a", Act(**asking(step=1, reward=2)))
        log.full = False
        for _ in range(2):
            await episodes.act("a", Act(**asking(step=1, reward=2)))
        for _ in range(2):
            await episodes.end("a", End(observation=[9, 9], step=2))
            await episodes.reward("a", Reward(reward=3, id="invoice"))
        await episodes.reward("older", Reward(reward=4, step=7))
        with pytest.raises(BadInput, match="has ended"):
            await episodes.act("a", Act(**asking(step=2)))
        return first

    first = asyncio.run(play())
    kinds = [("decision", 0), ("reward", 0), ("decision", 1), ("end", 2), ("reward", 1), ("reward", 7)]
    assert [(event.kind, event.step) for event in log] == kinds
    assert (log[0].action, log[0].log_probability) == (str(first["action"]), first["log_probability"])
    assert log[0].observation["action_mask"].tolist() == [True, True, False, True] and not log[3].terminated


def test_a_name_is_used_again_and_a_request_is_repeated_at_another_server(masked):
    first, second = (episodes_of(masked, log) for log in [ListLog()] * 2)

    async def play():
        await first.act("a", Act(**asking()))
        for server in (first, second):
            await server.act("a", Act(**asking(step=1, reward=1)))
        await first.end("a", End(terminated=True))
        await first.act("a", Act(**asking()))
        await first.reward("a", Reward(reward=5, step=1))  # late, for the earlier episode of that name
        with pytest.raises(BadInput, match="follows its decision"):
            await first.reward("a", Reward(reward=5, step=2))

    asyncio.run(play())
    along, repeated, late = (event for event in first._log if event.kind == "reward")
    assert along.reward_id == repeated.reward_id and (late.step, late.reward) == (1, 5)


def test_a_decision_that_has_been_paid_is_not_taken_for_a_new_one_and_a_second_end_pays(masked):
    episodes = episodes_of(masked, log := ListLog())

    async def play():
        await episodes.act("a", Act(**asking()))
        await episodes.reward("a", Reward(reward=1))
        with pytest.raises(BadInput, match="at step 1, not 0"):
            await episodes.act("a", Act(**asking()))
        for reward in (0, 2, 2):
            await episodes.end("a", End(terminated=True, reward=reward))

    asyncio.run(play())
    assert [event.reward for event in log if event.kind == "reward"] == [1, 0, 2]


def test_requests_share_a_batch_and_one_that_breaks_the_network_fails_alone(masked):
    episodes, sizes = episodes_of(masked), []

    def refuse_zeros(module, inputs):
        sizes.append(len(rows := inputs[0]["observation"]))
        assert rows.any(1).all()

    episodes.responder.current.decider.policy.observations.register_forward_pre_hook(refuse_zeros)

    async def play(name, observations):
        asked = (episodes.act(f"{name}{n}", Act(**asking(observation=seen))) for n, seen in enumerate(observations))
        return await asyncio.gather(*asked, return_exceptions=True)

    assert len(asyncio.run(play("a", [SEEN] * 300))) == 300 and sizes == [256, 44]
    assert list(map(type, asyncio.run(play("b", [SEEN, [0, 0], SEEN])))) == [dict, AssertionError, dict]


def test_abandoned_and_ended_episodes_take_no_more_memory(tmp_path):
    episodes = episodes_of(policy_file(tmp_path, "ppo", "Masked", {"where": "info"}, env__frame_stack=2, **MEMORY))

    async def play(name, ends):
        await episodes.act(name, Act(**asking()))
        await (episodes.end(name, End(terminated=True)) if ends else episodes.reward(name, Reward(reward=1, id=name)))

    async def bytes_after(names):
        for first in names[::50]:
            await asyncio.gather(*(play(f"e{number}", number % 2) for number in range(first, first + 50)))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = (asyncio.run(bytes_after(names)) for names in (range(400), range(400, 1400)))
    finally:
        tracemalloc.stop()
    assert after - before < 30_000 and episodes.forgotten > 500


def test_the_command_serves_a_file_until_it_is_stopped(masked, tmp_path):
    commands = Commands(tmp_path)
    server = commands.start([*STAMPEDE, "serve", str(masked), "--port", "0", "--explore", "0.3"])
    try:
        url = re.search(r"http://127.0.0.1:\d+", server.stdout.readline())[0]
        script = f"""import sys, stampede
client = stampede.Client("{url}")
print(client.decide(client.start_episode(), {SEEN}, {asking()["info"]})["probability"])
assert not {{"numpy", "torch", "ray", "gymnasium"}} & set(sys.modules)"""
        assert round(float(commands.run([sys.executable, "-c", script])), 4) in (0.1, 0.8)
    finally:
        server.send_signal(signal.SIGTERM)
    assert commands.finish(server) == ""


def test_the_same_weights_behind_other_wrappers_are_another_version(tmp_path):
    def file(high):
        rescale = {"gymnasium.wrappers:RescaleObservation": {"min_obs": 0, "max_obs": high}}
        return policy_file(tmp_path, "ppo", None, env__id="Pendulum-v1", env__wrappers=[rescale])

    with served(file(1)) as client:
        assert client.policy()["version"] == client.change_policy(file(1)) != client.change_policy(file(9))


def test_a_version_whose_action_has_other_columns_is_refused():
    def version(*actions):
        columns, config = Columns(["stock"], list(actions)), load_config("bc")
        spec = Spec(columns.space, spaces.Box(0, 1, (2,)), columns=columns)
        return Version(str(actions), Decider(config.algorithm.policy(spec, config.model)), {"source": "a table"})

    with pytest.raises(BadInput, match="The spaces differ"):
        Served(version("heat", "air"), Metrics()).change_to(version("air", "heat"))
