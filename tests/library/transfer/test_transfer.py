"""Streams of weights between threads, over shared memory and over gloo."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from rollmesh.errors import RollmeshError
from rollmesh.models.weights import outgoing, receive_weights, write_weights
from rollmesh.transfer import links, sender
from rollmesh.transfer.receiver import Receiver
from rollmesh.transfer.sender import Sender, share_of
from rollmesh.transfer.stream import Address, TransferError
from tests.support.tiny_models import make_model, plain_model

CPU, DTYPE = torch.device("cpu"), torch.bfloat16


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setitem(sender.BUCKET_BYTES, "cpu", 256)


@pytest.fixture(params=["shared memory", "gloo"])
def learner(request):
    return Sender(CPU, timeout=30, always_group=request.param == "gloo")


@pytest.fixture
def engines(tmp_path_factory):
    """Starts a receiver for each function that is given. Returns their addresses, and the functions' futures."""
    folder, receivers = tmp_path_factory.mktemp("s"), [Receiver(CPU, DTYPE) for _ in range(2)]
    with ThreadPoolExecutor() as threads:

        def start(*works):
            addresses = [receivers[index].listen(f"{folder}/{index}") for index in range(len(works))]
            return addresses, [threads.submit(work, one) for work, one in zip(works, receivers, strict=False)]

        yield start


def example():
    """Tensors that span buckets, end with one, and are empty, transposed or of another dtype."""
    torch.manual_seed(0)
    shapes = {"exact": (128,), "large": (40, 9), "scalar": (), "empty": (0, 3), "small": (5,)}
    tensors = {name: torch.randn(shape, dtype=DTYPE) for name, shape in shapes.items()}
    return tensors | {"turned": torch.randn(7, 11, dtype=DTYPE).T, "steps": torch.arange(3), "scale": torch.randn(70)}


def plain_sum(tensors):
    bits = (one.to(DTYPE).view(torch.int16) if one.is_floating_point() else one for one in tensors)
    return sum(sum(one.flatten().tolist()) for one in bits) % 2**64


def everything(receiver):
    return dict(receiver.receive())


def one_tensor(receiver):
    tensors = receiver.receive()
    next(tensors)
    tensors.close()


def test_every_receiver_gets_every_tensor_each_time(learner, engines):
    for factor in (1, 2):
        tensors = {name: value * factor for name, value in example().items()}
        addresses, results = engines(everything, everything)
        assert learner.send(tensors.items(), addresses, DTYPE) == plain_sum(tensors.values())
        for result in results:
            torch.testing.assert_close(result.result(), tensors, rtol=0, atol=0)


def test_group_is_kept_until_its_transfer_breaks(engines):
    learner, groups = Sender(CPU, always_group=True), []
    for work in (everything, everything, one_tensor, everything, everything):
        addresses, (result,) = engines(work)
        learner.send(example().items(), addresses, DTYPE)
        result.result()
        groups.append(addresses[0].group)
    assert groups[0] == groups[3] == "" != groups[1] == groups[2] != groups[4]


def test_receivers_that_leave_or_never_were_there_hold_up_no_other(learner, engines):
    addresses, results = engines(one_tensor, everything)
    learner.send(example().items(), [Address(f"{addresses[0].path}-gone"), *addresses], DTYPE)
    torch.testing.assert_close(results[1].result(), example(), rtol=0, atol=0)


def test_frozen_receiver_is_left_behind(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "frozen")
    with socket.create_server(path, family=socket.AF_UNIX):
        assert Sender(CPU, timeout=0.05).send(example().items(), [Address(path)], DTYPE) == plain_sum(
            example().values()
        )


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_weights_that_are_not_finite_never_arrive(learner, engines, value):
    tensors, seen = example(), []
    tensors["small"][3] = float(value)
    addresses, (result,) = engines(lambda receiver: seen.extend(name for name, _ in receiver.receive()))
    with pytest.raises(RollmeshError, match="small is not finite"):
        learner.send(tensors.items(), addresses, DTYPE)
    with pytest.raises(TransferError, match="broke off"):
        result.result()
    assert "exact" in seen
    assert "small" not in seen


def test_bytes_that_change_on_the_way_are_noticed(engines, monkeypatch):
    send = links.SharedSlot.send
    monkeypatch.setattr(links.SharedSlot, "send", lambda link, data: send(link, data | 1))
    addresses, (result,) = engines(everything)
    Sender(CPU).send(example().items(), addresses, DTYPE)
    with pytest.raises(TransferError, match=r"fingerprint \w+ arrived"):
        result.result()


def test_each_receiver_has_one_sender_and_it_is_the_one_on_its_gpu():
    receivers = [Address(str(index), gpu) for index, gpu in enumerate(["b", "x", "a", "y", "", "b"])]
    shares = [[one.path for one in share_of(rank, ["a", "b"], receivers)] for rank in range(2)]
    assert shares == [["2", "1", "4"], ["0", "5", "3"]]
    assert [len(share_of(rank, ["", ""], [Address("0"), Address("1")])) for rank in range(2)] == [1, 1]


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_stream_in_checkpoint_format_holds_what_the_file_would(architecture, tmp_path):
    model = plain_model(make_model(tmp_path / "model", architecture))
    written = write_weights(model, model.named_parameters(), tmp_path / "file", torch.float32)
    streamed = dict(outgoing(model, model.named_parameters(), checkpoint_format=True))
    torch.testing.assert_close(streamed, load_file(tmp_path / "file" / "model.safetensors"), rtol=0, atol=0)
    assert Sender(CPU).send(streamed.items(), [], torch.float32) == written


@pytest.mark.parametrize(
    ("other", "message"), [({"num_hidden_layers": 1}, "sent no model.layers.1"), ({"vocab_size": 301}, "the shape")]
)
def test_live_model_refuses_the_weights_of_another(engines, tmp_path, monkeypatch, other, message):
    monkeypatch.setitem(sender.BUCKET_BYTES, "cpu", 1 << 16)
    ours, theirs = plain_model(make_model(tmp_path / "a")), plain_model(make_model(tmp_path / "b", **other))
    addresses, (result,) = engines(lambda receiver: receive_weights(ours, receiver))
    Sender(CPU).send(theirs.named_parameters(), addresses, DTYPE)
    with pytest.raises(RollmeshError, match=message):
        result.result()
