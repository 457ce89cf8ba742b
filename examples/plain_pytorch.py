"""A plain PyTorch loop on scikit-learn's digits. The five marked lines differ from cross-entropy."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import socrates_fast as sf

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
everything = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(digits))
train_set, val_set = random_split(everything, [0.7, 0.3])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10 + 1))  # 1: one more output, for idk
criterion = sf.SocratesLoss(len(train_set))  # 2: was nn.CrossEntropyLoss()
loader = DataLoader(sf.WithIndex(train_set), batch_size=64, shuffle=True)  # 3: samples carry their index
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(20):
    for images, labels, index in loader:  # 4: take the index
        loss = criterion(model(images), labels, index)  # 5: and pass it on
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

val_images, val_labels = val_set[:]
with torch.no_grad():
    report = sf.evaluate(model(val_images), val_labels, idk=True)
print(report)
