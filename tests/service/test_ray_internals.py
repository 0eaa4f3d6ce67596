import pytest

from stampede.errors import RunFailure
from stampede.service.launchers import ray_internals


@pytest.mark.parametrize("path", [*ray_internals.PATCHES, *ray_internals.CALLED.values()])
def test_ray_still_has_the_private_part(path):
    assert ray_internals.find(path) is not None


def test_a_driver_is_no_worker():
    assert not ray_internals.is_worker()


def test_patches_hold_only_inside():
    def current():
        return [ray_internals.find(path) for path in ray_internals.PATCHES]

    before = current()
    with ray_internals.patched():
        assert all(now is False or now is not then for now, then in zip(current(), before, strict=True))
    assert current() == before


def test_a_part_that_ray_has_moved_is_named(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_monitor")
    with pytest.raises(RunFailure, match=r"has no ray\._private\.node:Node\.start_monitor"), ray_internals.patched():
        pass
