"""The journal's folder, when it is deleted under a running server."""

import shutil
import stat

import pytest

from stepfuse import Delta, UnavailableError
from stepfuse.actors.checkpoints.checkpoint import Checkpoint, Progress
from stepfuse.actors.checkpoints.journal import Entry, Journal
from stepfuse.config.settings import CheckpointSettings

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "replies"


@pytest.fixture
async def journal(folder):
    yield (journal := Journal(CheckpointSettings(dir=str(folder))))
    await journal.close()


def begin(journal, key):
    start = Checkpoint(version=1, model="m", kv_scheme="off", plans=[], choices=[Progress()])
    return journal.begin(key, Entry("request", "id", 0, start))


def append(journal, chunk, token):
    return journal.append(chunk, [Delta(choice=0, tokens=(token,))])


async def after_a_restart(folder, key):
    journal = Journal(CheckpointSettings(dir=str(folder)))
    found = await journal.find(key)
    await journal.close()
    return found and list(found[0].checkpoint.choices[0].tokens)


@pytest.mark.parametrize(
    "delete", [shutil.rmtree, lambda f: (f / "checkpoints.sqlite").unlink()], ids=["folder", "file"]
)
async def test_running_replies_move_to_a_new_file_and_ended_ones_stay_gone(journal, folder, delete):
    await append(journal, await begin(journal, b"ended"), 1)
    with journal.keeping(running := await begin(journal, b"running")):
        await append(journal, running, 2)
        delete(folder)
        await append(journal, await begin(journal, b"new"), 3)
        await append(journal, running, 4)
    assert await journal.find(b"ended") is None
    kept = [await after_a_restart(folder, key) for key in (b"ended", b"running", b"new")]
    assert kept == [None, [2, 4], [3]]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "checkpoints.sqlite")]
    assert modes == [0o700, 0o600]


async def test_nothing_is_lost_while_the_folder_cannot_be_made(journal, folder):
    with journal.keeping(running := await begin(journal, b"running")):
        await append(journal, running, 1)
        shutil.rmtree(folder)
        folder.write_text("in the way")
        with pytest.raises(UnavailableError, match="Not a directory"):
            await begin(journal, b"new")
        folder.unlink()
        await append(journal, running, 2)
    assert await after_a_restart(folder, b"running") == [1, 2]
