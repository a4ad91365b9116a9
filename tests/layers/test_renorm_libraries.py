"""The recipes of docs/recipes.md, against torchrl and sb3-contrib themselves. They need the extra `rl`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import fusedbn
from tests import backends
from tests.oracle import assert_near


def torchrl_layer(channels, **options):
    return pytest.importorskip("torchrl.modules").BatchRenorm1d(channels, **options)


def sb3_layer(channels, **options):
    return pytest.importorskip("sb3_contrib.common.torch_layers").BatchRenorm1d(channels, **options)


LIBRARIES = {"torchrl": torchrl_layer, "sb3": sb3_layer}


def trained(layer):
    for parameter in layer.parameters():
        parameter.data.normal_()
    for _ in range(3):
        layer(torch.randn(16, 4) * torch.tensor([0.01, 0.1, 1, 10]) + 2)
    return layer


@pytest.mark.parametrize(
    ("library", "options"), [("torchrl", {}), ("sb3", {}), ("sb3", {"affine": False})], ids=str
)
def test_their_checkpoint_gives_the_same_function(device, library, options):
    theirs = nn.Sequential(trained(LIBRARIES[library](4, eps=0.01, momentum=0.9, **options)))
    ours, state = nn.Sequential(fusedbn.BatchRenorm1d(4, eps=0.01, **options)).to(device), theirs.state_dict()
    ours.load_state_dict(state)
    x = torch.randn(5, 4)
    assert_near(ours.eval()(x.to(device)), theirs.eval().double()(x.double()))
    assert ours[0].num_batches_tracked == 3 and list(state) == list(theirs.state_dict())


def test_sb3s_checkpoint_warns_of_its_other_eps():
    with pytest.warns(UserWarning, match="eps is 1e-3"):
        fusedbn.BatchRenorm1d(4).load_state_dict(sb3_layer(4).state_dict())


@pytest.mark.parametrize("steps_taken", [4, 5, 6, 7])
@pytest.mark.parametrize("library", LIBRARIES)
def test_an_adopted_layer_leaves_the_warmup_with_theirs(device, library, steps_taken):
    theirs = LIBRARIES[library](4, eps=1e-9, momentum=0.2, warmup_steps=5)
    for _ in range(steps_taken):
        theirs(torch.randn(16, 4))
    ours = fusedbn.adopt_renorm(copy.deepcopy(theirs).to(device))
    assert (ours.eps, ours.momentum, ours.num_batches_tracked) == (1e-9, 0.2, steps_taken)
    x = torch.randn(2000, 4) * torch.tensor([0.1, 1, 2, 10]) + torch.tensor([0, 9, 1, 0])
    # sb3-contrib divides by the unbiased deviation, which is 1 / 4000 larger here.
    assert_near(ours(x.to(device)), theirs.double()(x.double()), eps=1e-4 if library == "sb3" else None)


def test_torchrls_limits_and_smooth_warmup():
    ours = fusedbn.adopt_renorm(torchrl_layer(4, max_r=2.0, max_d=4.0, warmup_steps=7, smooth=True).eval())
    assert (ours.rmax, ours.dmax, ours.schedule, ours.training) == (2, 4, (0, 7, 7), False)
    assert fusedbn.adopt_renorm(torchrl_layer(4, warmup_steps=0)).schedule is None


@pytest.mark.parametrize("library", LIBRARIES)
def test_adopting_keeps_parameters_and_shared_layers(library):
    layer = trained(LIBRARIES[library](4))
    model, x = nn.Sequential(layer, nn.Sequential(layer)).eval(), torch.randn(5, 4)
    parameters, expected = list(model.parameters()), model(x)
    assert fusedbn.adopt_renorm(model) is model and fusedbn.adopt_renorm(model) is model
    assert isinstance(model[0], fusedbn.AnyBatchRenorm) and model[0] is model[1][0]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.load_state_dict(model.state_dict())
        assert_near(clone(x), expected, roundings=16)


def test_what_cannot_be_adopted_is_left_with_a_warning():
    hooked = torchrl_layer(4)
    hooked.register_forward_hook(print)
    for layer in (hooked, type("Own", (type(hooked),), {})(4)):
        with pytest.warns(UserWarning, match="0 stays as it is"):
            assert fusedbn.adopt_renorm(nn.Sequential(layer))[0] is layer
    with pytest.warns(UserWarning, match="has no BatchRenorm1d"):
        fusedbn.adopt_renorm(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="policy"):
        fusedbn.adopt_renorm(object())


def counters(module, name):
    return [
        int(count)
        for key, tensor in module.state_dict().items()
        if key.endswith(name)
        for count in tensor.view(-1)
    ]


def test_sb3s_crossq(device):
    crossq, agents = pytest.importorskip("sb3_contrib").CrossQ, []
    options = {"learning_starts": 20, "batch_size": 16, "buffer_size": 100, "seed": 0, "device": device}
    for adopts in (False, True):
        agent = crossq(
            "MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8], "renorm_warmup_steps": 3}, **options
        )
        if adopts:
            fusedbn.adopt_renorm(agent.policy)
            first = agent.critic.q_networks[0][0]
            assert isinstance(first, fusedbn.AnyBatchRenorm)
        agents.append(agent.learn(29))
    assert counters(agent.policy, "steps") == counters(agents[0].policy, "steps") == [3, 3, 9, 9, 9, 9]
    assert (first.weight != 1).all()  # the optimizer, made before, still moves it

    stored = io.BytesIO()
    agent.save(stored)
    loaded, seen = crossq.load(io.BytesIO(stored.getvalue()), device=device), torch.randn(5, 3).numpy()
    assert not any(isinstance(layer, fusedbn.AnyBatchRenorm) for layer in loaded.policy.modules())
    assert_near(
        *(torch.from_numpy(one.predict(seen, deterministic=True)[0]) for one in (loaded, agent)), roundings=64
    )


@pytest.mark.kernel
def test_torchrls_crossq_loss_runs_its_critics_on_the_kernels(kernels):
    modules = pytest.importorskip("torchrl.modules")
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.objectives import CrossQLoss

    def step(adopts):
        torch.manual_seed(0)
        norm = {"norm_class": modules.BatchRenorm1d, "norm_kwargs": {"num_features": 8, "warmup_steps": 0}}
        critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8], **norm), ["observation", "action"])
        head = TensorDictModule(
            nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
        )
        actor = modules.ProbabilisticActor(head, ["loc", "scale"], distribution_class=modules.TanhNormal)
        if adopts:
            fusedbn.adopt_renorm(critic)
        loss = CrossQLoss(actor.to(kernels), critic.to(kernels), num_qvalue_nets=2, target_entropy=-1.0)
        loss.make_value_estimator(gamma=0.99)
        flags = torch.zeros(32, 1, dtype=torch.bool)
        after = {
            "observation": torch.randn(32, 3),
            "reward": torch.randn(32, 1),
            "done": flags,
            "terminated": flags,
        }
        batch = TensorDict(
            {"observation": torch.randn(32, 3), "action": torch.rand(32, 1), "next": after}, [32]
        )
        value = loss.qvalue_loss(batch.to(kernels))[0].mean()
        value.backward()
        layer = loss.qvalue_network_params["module", "1"]
        return value, layer["weight"].grad, layer["running_mean"], layer["num_batches_tracked"].float()

    expected, before = step(adopts=False), backends.launches()
    for actual, wanted in zip(step(adopts=True), expected, strict=True):
        assert_near(actual, wanted, roundings=64)
    assert backends.launches() - before == 2 and expected[-1].tolist() == [1, 1]
