"""The pytest plug-in that seeds the model for each test, and checks that every kernel has run."""

import collections
import zlib

import pytest

from support import model

LAUNCHES = pytest.StashKey[collections.Counter]()
OLDER_CARDS = ("sm_80", "sm_89")


def pytest_addoption(parser):
    parser.addoption("--model-seed", type=int, default=0, help="gives the host model other schedules")
    parser.addoption("--every-kernel", action="store_true", help="fail if a kernel never ran on the model")
    parser.addoption("--every-case", action="store_true", help="run each case on each modelled card")


def pytest_configure(config):
    config.addinivalue_line("markers", "model: runs on the host model of the card")
    config.addinivalue_line("markers", "not_on_model: too large for the host model, or needs a real card")
    config.addinivalue_line("markers", "sampled_on_model(n): slow, so the host model runs one case in n")
    config.addinivalue_line("markers", "on_blackwell(only=False): also runs on the modelled sm_100")
    config.stash[LAUNCHES] = collections.Counter()
    if config.getoption("every_kernel") and not model.cards():
        raise pytest.UsageError("--every-kernel needs the model's build of Foveal on PYTHONPATH")


def _is_chosen(item):
    """The older cards differ only in their shared memory, so they share out the `device` tests."""
    card = item.callspec.params.get("device") if item.get_closest_marker("model") else None
    if card is None:
        return True
    lot, turn = divmod(zlib.crc32(item.name.replace(card, "").encode()), len(OLDER_CARDS))
    sample = item.get_closest_marker("sampled_on_model")
    return (card not in OLDER_CARDS or card == OLDER_CARDS[turn]) and not (sample and lot % sample.args[0])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_case"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_chosen(item)])
        items[:] = filter(_is_chosen, items)


def pytest_runtest_setup(item):
    """A test gets the same schedules alone as in a whole run."""
    if item.get_closest_marker("model"):
        model.seed(item.config.getoption("model_seed") << 32 | zlib.crc32(item.nodeid.encode()))


@pytest.fixture(autouse=True)
def _native_kernels_on_the_modelled_blackwell(request):
    parameters = request.node.callspec.params if request.node.get_closest_marker("model") else {}
    if parameters.get("device", parameters.get("gpu")) == model.BLACKWELL:
        request.getfixturevalue("monkeypatch").setenv("FOVEAL_KERNELS", "native")


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[LAUNCHES].update(getattr(node, "workeroutput", {}).get("launches", {}))


def pytest_sessionfinish(session):
    config = session.config
    if not config.getoption("every_kernel"):
        return
    if hasattr(config, "workeroutput"):
        config.workeroutput["launches"] = model.launches()
        return
    config.stash[LAUNCHES].update(model.launches())
    if not all(config.stash[LAUNCHES].values()):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if launches := config.stash[LAUNCHES]:
        idle = sorted(name for name, count in launches.items() if count == 0)
        terminalreporter.section(
            f"{len(launches) - len(idle)} of {len(launches)} kernels ran", red=bool(idle)
        )
        for name in idle:
            terminalreporter.line(f"never ran: {name}")
