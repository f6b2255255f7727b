"""A convolutional network with batch norm for Fashion-MNIST: `estimator train examples/torch/fashion_cnn.yaml`."""

from torch import nn

from estimator.backends.torch import TorchEstimator


def block(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class FashionCNN(TorchEstimator):
    def __init__(self, *, width: int = 16, dropout: float = 0.3, **options):
        super().__init__(**options)
        self.width, self.dropout = width, dropout

    def build(self, features, context):
        width = self.width
        return nn.Sequential(
            *block(1, width),
            nn.MaxPool2d(2),
            *block(width, 2 * width),
            nn.MaxPool2d(2),
            *block(2 * width, 4 * width),
            nn.Flatten(),
            nn.Dropout(self.dropout),
            nn.Linear(4 * width * 7 * 7, 10),
        )

    def forward(self, variables, features, context):
        logits = variables(features["pixels"][:, None])
        return {"logits": logits, "probabilities": logits.softmax(1), "classes": logits.argmax(1)}

    def loss(self, predictions, labels):
        return nn.functional.cross_entropy(predictions["logits"], labels, reduction="none")

    def default_metrics(self):
        return ["accuracy"]
