"""LightningModules on made-up data. With `noisy=False` nothing is drawn once they are made."""

import lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MaxMetric
from torchmetrics.classification import MulticlassAccuracy

WIDTH = 6
CLASSES = 3


def blobs(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    return TensorDataset(2 * torch.eye(CLASSES, WIDTH)[labels] + torch.randn(rows, WIDTH, generator=generator), labels)


class Blobs(L.LightningDataModule):
    """An epoch has five batches, of which the last is short."""

    def __init__(self, noisy: bool = True):
        super().__init__()
        self.noisy = noisy

    def setup(self, stage):
        if stage == "fit":
            self.parts = random_split(blobs(112), [72, 40]) if self.noisy else (blobs(72), blobs(40, seed=1))

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16, shuffle=self.noisy)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 16)

    def test_dataloader(self):
        return DataLoader(blobs(24, seed=2), 16)

    predict_dataloader = test_dataloader


class Classifier(L.LightningModule):
    """Has torchmetrics, and a best score that only a metric's state holds and that training reads."""

    def __init__(self, noisy: bool = True, schedule: str = "one_cycle", rate: float = 0.05, norm: bool = True):
        super().__init__()
        self.save_hyperparameters()
        hidden = nn.Linear(WIDTH, 16), nn.BatchNorm1d(16) if norm else nn.Identity(), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Dropout(0.2 if noisy else 0), nn.Linear(16, CLASSES))
        self.train_accuracy = MulticlassAccuracy(CLASSES)
        self.accuracy = MulticlassAccuracy(CLASSES)
        self.best = MaxMetric()
        self.smoothing = 0.0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = cross_entropy(logits, y, label_smoothing=self.smoothing + 0.01 * batch_idx)
        self.train_accuracy(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.accuracy(logits, y)
        self.log_dict({"val_loss": cross_entropy(logits, y), "val_accuracy": self.accuracy})

    def on_validation_epoch_end(self):
        self.best.update(self.accuracy.compute())
        self.log("best_accuracy", self.best.compute())

    def on_train_epoch_end(self):
        self.smoothing = 0.1 * self.best.compute().item() if self.best.update_called else 0.05

    def test_step(self, batch):
        self.log("test_loss", cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        if self.hparams.schedule == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0, threshold=0.3)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_accuracy"}}
        if self.hparams.schedule == "epochs":
            parts = [lr_scheduler.LinearLR(optimizer, total_iters=1), lr_scheduler.StepLR(optimizer, 1, 0.5)]
            return [optimizer], [lr_scheduler.SequentialLR(optimizer, parts, [1])]
        scheduler = lr_scheduler.OneCycleLR(optimizer, self.hparams.rate, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Points(L.LightningDataModule):
    """Its batches have three items, of which none is a label or an index."""

    def __init__(self, noisy: bool = True):
        super().__init__()
        self.noisy = noisy

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(2)
        points = torch.tensor([2.0, -1.0]) + 0.3 * torch.randn(72, 2, generator=generator)
        rest = torch.randn(72, 3, generator=generator), 0.5 + torch.rand(72, generator=generator)
        return DataLoader(TensorDataset(points, *rest), 16, shuffle=self.noisy)


class GAN(L.LightningModule):
    """Has manual optimization, a scheduler that it steps itself, and a training_step that returns nothing."""

    def __init__(self, noisy: bool = True):
        super().__init__()
        self.automatic_optimization = False
        self.noisy = noisy
        self.generator = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
        self.critic = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Dropout(0.1 if noisy else 0), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        real, noise, weights = batch
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn_like(noise) if self.noisy else noise)
        critic_loss = (weights * softplus(-self.critic(real))[:, 0]).mean() + softplus(
            self.critic(fake.detach())
        ).mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        self.clip_gradients(for_critic, gradient_clip_val=0.5, gradient_clip_algorithm="norm")
        for_critic.step()
        self.log("critic_loss", critic_loss)
        if batch_idx % 2 == 0:
            with self.toggled_optimizer(for_generator):
                warmup = min(1.0, self.global_step / 10)  # It counts the steps of both optimizers.
                for_generator.zero_grad()
                self.manual_backward(warmup * softplus(-self.critic(fake)).mean())
                for_generator.step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.02, (0.5, 0.99)) for part in (self.generator, self.critic)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.9)]
