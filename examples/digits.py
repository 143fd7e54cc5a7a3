"""An image classifier on scikit-learn's digits. Run it with python, torchrun or deepspeed."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import dstrain

images, labels = map(torch.tensor, load_digits(return_X_y=True))
x, x_test, y, y_test = train_test_split(images.view(-1, 1, 8, 8) / 16, labels, random_state=0)


def network() -> nn.Module:
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 10))


config = dstrain.RunConfig(global_batch_size=64, num_train_epochs=12, learning_rate=1e-2)
metrics = {"accuracy": MulticlassAccuracy(10, average="micro")}
data = (x, y), (x_test, y_test)
trainer = dstrain.Trainer(network, nn.CrossEntropyLoss(), *data, config=config, metrics=metrics)
trainer.train()
