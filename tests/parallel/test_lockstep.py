"""The leader's engine and a follower's, with the pipe between them replaced."""

import signal
from contextlib import ExitStack

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation.runner import Runner
from fakmodels.parallel import Follower, Leader
from fakmodels.parallel.processes import uninterrupted
from tests import checkpoints
from tests.generation.helpers import ENDLESS, bytes_for, finish_all, set_limits
from tests.models.test_embeddings import write_settings
from tests.parallel.ranks import on_each_rank


class Line:
    """Stands for the team and for the link. An empty message hangs up."""

    def __init__(self, group):
        self.group = group
        self.before_leaving = ExitStack()

    def tell(self, message):
        padded = torch.frombuffer(bytearray(message.ljust(2**14, b"\0")), dtype=torch.uint8)
        ops.collectives.dist.all_reduce(padded, group=self.group.handle)
        return padded.numpy().tobytes()

    def listen(self):
        if not any(message := self.tell(b"")):
            raise EOFError
        return message

    def fail(self, error):
        raise SystemExit(error)


def led(folder, work, tokenizer=None, **options):
    """What `work` returns for the leader's engine, and the follower's counts."""

    def run(model):
        line = Line(model.group)
        if model.group.rank:
            follower = Follower(line, model, tokenizer, **options)
            with pytest.raises(EOFError):
                follower.follow()
            return follower.stats
        result = work(Leader(line, model, tokenizer, **options))
        line.tell(b"")
        return result

    return on_each_rank(2, folder, run)


@pytest.mark.parametrize("like", ["cpu", "cuda"])
def test_requests_come_and_go_alike_while_pages_are_scarce(checkpoint, monkeypatch, like):
    """A GPU's engine stays a step ahead of its tokens, so an answer that a stop string ends is still in the next."""
    set_limits(monkeypatch, like)
    folder = checkpoint("qwen3")
    whole, tokenizer = fakmodels.load(folder, "cpu"), fakmodels.load_tokenizer(folder)

    def work(engine):
        drawn = {"max_new_tokens": 20, "temperature": 1.0, "stop": ["e", "t"]}
        dropped = engine.add([5] * 20, max_new_tokens=30, **ENDLESS)
        requests = [engine.add_text("Once upon a time", seed=seed, **drawn) for seed in range(4)]
        engine.cancel(engine.add([6], **ENDLESS))
        for _ in range(3):
            engine.step()
        engine.cancel(dropped)
        requests.append(engine.add_text("Yes or no?", regex="yes|no", temperature=0))
        finish_all(engine)
        assert dropped.finish == "cancelled"
        return [request.reply.text for request in requests], engine.stats

    expected, _ = work(fakmodels.Engine(whole, tokenizer))
    (texts, ours), theirs = led(folder, work, tokenizer, cache_bytes=bytes_for(whole, 64) // 2)
    assert texts == expected
    assert (theirs.steps, theirs.new_tokens, theirs.prompt_tokens) == (ours.steps, ours.new_tokens, ours.prompt_tokens)


def test_an_embedding_model_that_is_asked_for_text_goes_on(tmp_path):
    folder = write_settings(checkpoints.write(tmp_path, "llama"))
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))

    def work(engine):
        requests = [engine.add([5, 6]), engine.add([7])]
        finish_all(engine)
        return [str(request.error) for request in requests]

    errors, _ = led(folder, work)
    assert ["without a head" in error for error in errors] == [True, True]


def test_a_pass_that_fails_is_not_tried_again(checkpoint, monkeypatch):
    def run_out_of_memory(*_, **__):
        raise MemoryError("none is left")

    model = fakmodels.load(checkpoint("qwen3"), "cpu")
    line = Line(model.group)
    line.tell = lambda message: None
    engine = Leader(line, model, None)
    engine.add([5, 6])
    monkeypatch.setattr(Runner, "run", run_out_of_memory)
    with pytest.raises(SystemExit, match="none is left"):
        engine.step()


def test_a_follower_that_chose_other_tokens_says_so(checkpoint):
    models = [fakmodels.load(checkpoint(family), "cpu") for family in ("qwen3", "llama")]
    messages = []
    line = Line(ops.Group())
    line.tell, line.listen = messages.append, lambda: messages.pop(0)
    leader = Leader(line, models[0], None)
    leader.add([5, 6], max_new_tokens=4, **ENDLESS)
    finish_all(leader)
    with pytest.raises(RuntimeError, match="other tokens"):
        Follower(line, models[1], None).follow()


def test_ctrl_c_waits_for_the_end_of_a_step():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
    assert reached
