import sys

from tests.end_to_end.commands import Commands


def test_importing_the_package_loads_neither_torch_nor_ray(tmp_path):
    loaded = "print(*sorted({'torch', 'ray', 'numpy'} & set(sys.modules)))"
    script = f"import sys, stampede; {loaded}; [getattr(stampede, name) for name in stampede.__all__]; {loaded}"
    assert Commands(tmp_path).run([sys.executable, "-c", script]) == "\nnumpy torch\n"


def test_listing_the_presets_does_not_load_torch(tmp_path):
    script = "import sys; from stampede.service import cli; cli.presets(); print('torch' in sys.modules)"
    *listed, loaded = Commands(tmp_path).run([sys.executable, "-c", script]).splitlines()
    assert (len(listed) > 10, loaded) == (True, "False")
