"""Interruptions, resuming, and outputs that are not plain files."""

import os
import select
import signal
import threading
from itertools import count

import pytest

from seqdraft import Generator
from seqdraft.bundle.cache import lock
from tests import tiny
from tests.cli.running import FAST, child, full_disk, run, write_lines

TEXTS = [*tiny.sentences(5), "", *tiny.sentences(24, seed=1)]
FLAGS = (*FAST, "--batch-size", 1, "--max-new-tokens", 6)  # so windows have 8 lines

# Dies with the third window half written.
KILLER = """
import os, signal, sys
PARTIAL = sys.argv[-1] + ".partial"
fsync, sizes = os.fsync, []
def dying(descriptor):
    if os.path.exists(PARTIAL) and os.path.samestat(status := os.fstat(descriptor), os.stat(PARTIAL)):
        sizes.append(status.st_size)
    if len(sizes) == 3:
        os.ftruncate(descriptor, (sizes[1] + sizes[2]) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)
os.fsync = dying
"""


@pytest.fixture(scope="module")
def expected(generator):
    texts = [text and generator("t5").generate(text, max_new_tokens=6, drafter="none").text for text in TEXTS]
    assert len(set(texts)) > 15
    return "".join(f"{text}\n" for text in texts)


@pytest.fixture
def command(bundle, tmp_path):
    (tmp_path / "out").write_text("precious\n")
    return "generate", bundle("t5"), *FLAGS, "-i", write_lines(tmp_path / "in", TEXTS), "-o", tmp_path / "out"


def interrupted(command, windows):
    """Ctrl-C after this many windows."""
    calls = count()

    class Stopping(Generator):
        def generate(self, texts, **options):
            if texts and next(calls) == windows:
                raise KeyboardInterrupt
            return super().generate(texts, **options)

    return run(*command, generator=Stopping)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_replaces_the_old_one_through_a_link_and_keeps_its_mode(command, expected, tmp_path):
    (tmp_path / "out").chmod(0o600)
    (tmp_path / "link").symlink_to("out")
    assert run(*command, "-o", tmp_path / "link")[:2] == (0, "")
    assert (tmp_path / "out").read_text() == expected
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600
    assert names(tmp_path) == ["in", "link", "out"]


def test_an_empty_input_gives_an_empty_file(command, tmp_path):
    write_lines(tmp_path / "in", [])
    assert run(*command).status == 0
    assert ((tmp_path / "out").read_text(), names(tmp_path)) == ("", ["in", "out"])


def test_ctrl_c_twice_then_resume(command, expected, tmp_path):
    ran = interrupted(command, 1)
    assert ran.status == 130
    assert "Kept 8 lines" in ran.err
    assert "Kept 24 lines" in interrupted([*command, "--resume"], 2).err
    assert (tmp_path / "out").read_text() == "precious\n"
    assert "\n6 lines, " in run(*command, "--resume", "--batch-size", 3).err
    assert ((tmp_path / "out").read_text(), names(tmp_path)) == (expected, ["in", "out"])
    assert "already complete" in run(*command, "--resume").err
    assert (tmp_path / "out").read_text() == expected
    (tmp_path / "out").write_text("edited\n")
    assert "written again" in run(*command, "--resume").err
    assert (tmp_path / "out").read_text() == expected


def test_sigkill_in_the_middle_of_a_write_then_resume(command, expected, tmp_path):
    with child(*command, before=KILLER) as process:
        assert process.wait(120) == -signal.SIGKILL
    assert (tmp_path / "out").read_text() == "precious\n"
    assert (tmp_path / "out.partial").read_text().count("\n") > 16
    assert "Resuming after line 16." in run(*command, "--resume").err
    assert ((tmp_path / "out").read_text(), names(tmp_path)) == (expected, ["in", "out"])


def test_a_full_disk_then_resume(command, expected, tmp_path):
    whole = run(*command[:-2], "--jsonl").out
    with full_disk(len(whole) - 100):
        ran = run(*command, "--jsonl")
    assert ran.status == 1
    assert "Kept 24 lines" in ran.err
    assert "free space" in ran.err
    assert (tmp_path / "out").read_text() == "precious\n"
    assert run(*command, "--jsonl", "--resume").status == 0
    assert (tmp_path / "out").read_text() == whole


@pytest.mark.parametrize("change", ["input", "model", "--prefix", "--jsonl", "out.partial"])
def test_resume_refuses_what_changed_and_keeps_the_work(command, bundle, tmp_path, change):
    interrupted(command, 1)
    if change == "input":
        write_lines(tmp_path / "in", [*TEXTS[:-1], "ban"])
    if change == "out.partial":
        (tmp_path / change).write_text((tmp_path / change).read_text().upper())
    model = bundle("bart" if change == "model" else "t5")
    flags = {"--prefix": ["--prefix", "ban "], "--jsonl": ["--jsonl"]}.get(change, [])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = run("generate", model, *command[2:], *flags, "--resume")
    assert ran.status == 1
    assert f"has changed: {change}." in ran.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_without_resume_earlier_work_lasts_until_there_is_new(command, expected, tmp_path):
    interrupted(command, 2)
    interrupted(command, 0)
    assert (tmp_path / "out.partial").read_text().count("\n") == 16
    assert "Starting again" in run(*command).err
    assert (tmp_path / "out").read_text() == expected


def test_files_that_are_not_ours_to_write(command, tmp_path):
    os.link(tmp_path / "in", tmp_path / "alias")
    assert "same file as the input" in run(*command, "-o", tmp_path / "alias").err
    with lock((tmp_path / "out").resolve(), "generate"):
        assert "Another run is writing" in run(*command).err
    (tmp_path / "out.partial").write_text("mine")
    assert "in the way" in run(*command).err
    assert [(tmp_path / name).read_text() for name in ("out", "out.partial")] == ["precious\n", "mine"]


def test_fifos_at_both_ends(command, expected, tmp_path):
    source, sink, received = tmp_path / "source", tmp_path / "sink", []
    os.mkfifo(source)
    os.mkfifo(sink)
    threading.Thread(target=write_lines, args=(source, TEXTS), daemon=True).start()
    (reader := threading.Thread(target=lambda: received.append(sink.read_text()), daemon=True)).start()
    assert run(*command, "-i", source, "-o", sink).status == 0
    reader.join(60)
    assert received == [expected]
    assert sink.is_fifo()


def test_a_descriptor_is_appended_to_and_not_replaced(command, expected, tmp_path):
    with (tmp_path / "out").open("a") as file:
        assert run(*command, "-o", f"/dev/fd/{file.fileno()}").status == 0
    assert (tmp_path / "out").read_text() == "precious\n" + expected


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device(command):
    ran = run(*command, "-o", "/dev/full")
    assert ran.status == 1
    assert "No space left" in ran.err


@pytest.mark.parametrize(("ending", "status"), [("broken pipe", 141), ("SIGINT", 130), ("SIGTERM", 143)])
def test_a_pipe_is_answered_line_by_line_and_ends_quietly(bundle, expected, ending, status):
    # A test runner in the background passes on an ignored SIGINT.
    before = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with child("generate", bundle("t5"), *FAST, "--max-new-tokens", 6, before=before, bufsize=0) as process:
        for text, answer in zip(TEXTS[:2], expected.splitlines(keepends=True), strict=False):
            process.stdin.write(f"{text}\n".encode())
            assert select.select([process.stdout], [], [], 120)[0]
            assert process.stdout.readline().decode() == answer
        if ending == "broken pipe":
            process.stdout.close()
            process.stdin.write(b"ban\n")
        else:
            process.send_signal(getattr(signal, ending))
        assert process.wait(120) == status
        assert [line for line in process.stderr if not line.startswith(b"Output cut off")] == []
