"""Training code as people write it, with no thought of checkpoints. The crash test runs it too."""

import collections
import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from estimator import Objective, StandardInputStep, Step
from estimator.backends.torch import TorchEstimator
from monitors import BaseMonitor

X = np.random.default_rng(0).normal(size=(128, 4)).astype(np.float32)
Y = np.abs(X).sum(axis=1)


def network(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, outputs))


class Regressor(TorchEstimator):
    def build(self, features, context):
        return network()

    def forward(self, module, features, context):
        return {"scores": module(features["x"])[:, 0]}

    def loss(self, predictions, labels):
        return (predictions["scores"] - labels) ** 2


class CarriedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)
        self.head = nn.Linear(8, 1)
        self.hidden = None

    def forward(self, x):
        output, hidden = self.lstm(x[..., None], self.hidden if self.training else None)
        if self.training:
            self.hidden = tuple(each.detach() for each in hidden)
        return self.head(output[:, -1])


class TruncatedBPTT(Regressor):
    def build(self, features, context):
        return CarriedLSTM()


class MeanTeacher(Regressor):
    """The teacher, which predicts, follows the student through `.data`."""

    def build(self, features, context):
        student = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.teacher = copy.deepcopy(student)
        self.updates = 0
        return student

    def forward(self, module, features, context):
        return {"scores": self.teacher.eval()(features["x"])[:, 0]}

    def objective(self, module, features, labels, context):
        if not context.training:
            return super().objective(module, features, labels, context)
        self.updates += 1
        decay = min(1 - 1 / self.updates, 0.9)
        for mean, each in zip(self.teacher.parameters(), module.parameters(), strict=True):
            mean.data.mul_(decay).add_(each.data, alpha=1 - decay)
        with torch.no_grad():
            target = self.teacher.train()(features["x"] + 0.1 * torch.randn_like(features["x"]))
        scores = module(features["x"])
        return Objective(functional.mse_loss(scores[:, 0], labels) + functional.mse_loss(scores, target))


class AdversarialStep(StandardInputStep):
    def __init__(self, dataset_fn, distribution):
        super().__init__(dataset_fn, distribution)
        self.nets = self.graph.variables
        self.optimizers = {name: torch.optim.Adam(net.parameters(), 0.01) for name, net in self.nets.items()}
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.995) for each in self.optimizers.values()]

    def __call__(self, requests=()):
        real = self.graph.place(self.next_batch())[0]["x"]
        fake = self.nets["generator"](torch.randn(len(real), 2))
        judge = self.nets["judge"]
        self.update("judge", functional.softplus(judge(fake.detach())) + functional.softplus(-judge(real)))
        loss = self.update("generator", functional.softplus(-judge(fake)))
        for scheduler in self.schedulers:
            scheduler.step()
        return {"loss": loss}

    def update(self, name, losses):
        self.optimizers[name].zero_grad()
        losses.mean().backward()
        self.optimizers[name].step()
        return losses.mean().item()


class GAN(TorchEstimator):
    def build(self, features, context):
        return nn.ModuleDict({"generator": network(2, 4), "judge": network()})

    def make_step(self, dataset_fn, distribution):
        return AdversarialStep(dataset_fn, distribution)


Transition = collections.namedtuple("Transition", ["state", "action", "reward", "next_state"])


class ReplayBuffer:
    def __init__(self, capacity):
        self.memory = collections.deque(maxlen=capacity)

    def push(self, *transition):
        self.memory.append(Transition(*transition))

    def sample(self, count):
        return random.choices(self.memory, k=count)


class Corridor:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.position = np.zeros(4, np.float32)

    def step(self, action):
        self.position += self.rng.normal(action - 0.5, 0.3, 4)
        if abs(self.position[0]) < 2:
            return self.position.copy(), 0.0
        reward = float(self.position[0] > 0)
        self.position = np.zeros(4, np.float32)
        return None, reward


class QLearningStep(Step):
    def __init__(self, distribution):
        super().__init__(distribution)
        self.policy = self.graph.variables
        self.target = copy.deepcopy(self.policy)
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), lr=0.01, amsgrad=True)
        self.buffer = ReplayBuffer(50)
        self.env = Corridor()
        self.epsilon = 1.0
        self.steps = 0

    def __call__(self, requests=()):
        state = torch.tensor(self.env.position)
        action = random.randrange(2) if random.random() < self.epsilon else self.policy(state).argmax().item()
        next_state, reward = self.env.step(action)
        self.buffer.push(state, action, reward, next_state)

        batch = Transition(*zip(*self.buffer.sample(8), strict=True))
        with torch.no_grad():
            later = [0 if each is None else self.target(torch.from_numpy(each)).max() for each in batch.next_state]
        values = self.policy(torch.stack(batch.state))[range(8), list(batch.action)]
        loss = functional.smooth_l1_loss(values, torch.tensor(batch.reward) + 0.9 * torch.tensor(later))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        self.epsilon *= 0.98
        self.steps += 1
        if self.steps % 7 == 0:
            self.target.load_state_dict(self.policy.state_dict())
        return {"loss": loss.item()}


class DQN(TorchEstimator):
    def build(self, features, context):
        return network(4, 2)

    def make_step(self, dataset_fn, distribution):
        return QLearningStep(distribution)


class Hook(BaseMonitor):
    """Calls `function(model, step)` as each step begins."""

    def __init__(self, function):
        super().__init__()
        self._call = function

    def step_begin(self, step):
        self._call(self.estimator, step)


MODELS = {"bptt": TruncatedBPTT, "teacher": MeanTeacher, "gan": GAN, "dqn": DQN}
