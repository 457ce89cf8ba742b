"""Give a pretrained timm model an idk output, fine-tune it, and score it over views. Downloads 47 MB."""

import timm
import torch
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import socrates_fast as sf

torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

# A stand-in for your data: small crops of scikit-learn's two photographs, in two of ImageNet's classes.
PALACE = 698
DAISY = 985
photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
crop = v2.Compose([v2.RandomResizedCrop(64, scale=(0.1, 0.5)), normalize])
crops = torch.stack([crop(photo) for _ in range(48) for photo in photos])
classes = torch.tensor([PALACE, DAISY] * 48)
train_set = TensorDataset(crops[:64], classes[:64])
val_images = crops[64:]
val_labels = classes[64:]

with torch.no_grad():
    pretrained_logits = model(val_images)
    model.fc = sf.add_idk_output(model.fc)
    widened_logits = model(val_images)
print("same predictions:", torch.equal(pretrained_logits.argmax(1), widened_logits.argmax(1)))

# The model stays in eval mode, which keeps BatchNorm's statistics on so little data.
criterion = sf.SocratesLoss(len(train_set))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(2):
    for images, labels, index in DataLoader(sf.WithIndex(train_set), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        criterion(model(images), labels, index).backward()
        optimizer.step()

originals, vote = sf.score_views(model, val_images, idk=True, views=5)
print(f"accuracy before: {(pretrained_logits.argmax(1) == val_labels).float().mean():.0%}")
print(f"accuracy after, by the vote of 5 views: {(vote.label == val_labels).float().mean():.0%}")
print(
    f"mean confidence: {originals.confidence.mean():.3f}; least over views: {vote.min_confidence.mean():.3f}"
)
