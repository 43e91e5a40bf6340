"""Fine-tune an image classifier with transformers: python classify_images.py IMAGES [MODEL]

IMAGES is a pack, or a folder with a folder for each class. Start the command again to resume.
"""

import sys
from pathlib import Path

from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainingArguments

import forebay as fb
from forebay import hf

path, name = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "microsoft/resnet-18"
train, held_out = fb.open(path).split(0.2)
processor = AutoImageProcessor.from_pretrained(name)
model = AutoModelForImageClassification.from_pretrained(
    name, id2label=dict(enumerate(train.classes)), ignore_mismatched_sizes=True
)


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


trainer = hf.Trainer(
    model,
    TrainingArguments("classifier", learning_rate=5e-4, save_strategy="epoch", save_total_limit=1),
    train_dataset=fb.Loader(train, 16, shuffle=True, transform=processor),
    eval_dataset=fb.Loader(held_out, 64, transform=processor),
    processing_class=processor,
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=any(Path("classifier").glob("checkpoint-*")))
trainer.save_model()
print(f"accuracy: {100 * trainer.evaluate()['eval_accuracy']:.1f}")
