"""Has each metric's original package write tiny random checkpoints, load them again and score some texts.

It runs in the environment that record.sh makes, and imports nothing from Drivetrain.
"""

import contextlib
import io
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import comet
import pytorch_lightning
import sentencepiece
import torch
import transformers
from bleurt_pytorch import BleurtConfig, BleurtForSequenceClassification, BleurtTokenizer
from bleurt_pytorch.bleurt.tokenization_bleurt_sp import BleurtSPTokenizer
from comet.models import RegressionMetric, UnifiedMetric
from pytorch_lightning.core.saving import save_hparams_to_yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

RECORDED = Path(__file__).resolve().with_name("recorded")
PACKAGES = ("bleurt-pytorch", "sentence-transformers", "transformers", "unbabel-comet")
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SIZES = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "num_hidden_layers": 2}

ENGLISH, GERMAN, FRENCH = "A dog runs on the beach.", "Ein Hund läuft über den Strand.", "Un chien court sur la plage."
CHINESE, RUSSIAN = "今天天气很好。", "Сегодня хорошая погода."
TRIPLES = [
    (ENGLISH, "Ein Hund rennt.", GERMAN),
    (ENGLISH, GERMAN, "Ein Hund rennt."),
    (GERMAN, FRENCH, FRENCH),
    ("dog", "Hund", "chien"),
    (CHINESE, RUSSIAN, "The weather is fine."),
    ("Œuf 🥚", "ﬁne café\u00a0\uff21", "fine cafe\u0301 A"),
    (" A  dog\n", "\tEin   Hund ", "EIN HUND\n\n"),
    ("a <pad> b", "c </s> [SEP] <pad>d", "e[CLS]f [SEP] <s>"),
    ("", "", ""),
    ("", GERMAN, FRENCH),
    (ENGLISH, "", GERMAN),
    (ENGLISH, GERMAN, ""),
    (ENGLISH, " ", "\n"),
    (f"{ENGLISH} " * 30, "Hund", "chien"),
    ("dog", f"{GERMAN} " * 30, "chien"),
    ("dog", "Hund", f"{FRENCH} " * 30),
    (f"{ENGLISH} " * 20, f"{GERMAN} " * 30, f"{FRENCH} " * 25),
    (f"{ENGLISH} " * 20, f"{GERMAN} " * 20, f"{FRENCH} " * 40),
]


def train_pieces(scratch, **options):
    """The usual normalisation table would take 240 KB, so a few of its rules stand in."""
    rules = {"FB01": "66 69", "FF21": "41", "A0": "20", "9": "20", "A": "20", "65 301": "E9"}
    (scratch / "rules.tsv").write_text("".join(f"{old}\t{new}\n" for old, new in rules.items()))
    lines = [ENGLISH, GERMAN, FRENCH, CHINESE, RUSSIAN, "The weather is fine.", "Ein Hund rennt zum café."]
    model = io.BytesIO()
    with contextlib.chdir(scratch):  # the model keeps the rules' path
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines * 3),
            model_writer=model,
            vocab_size=90,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_tsv="rules.tsv",
            num_threads=1,
            minloglevel=2,
            **options,
        )
    (path := scratch / "pieces.model").write_bytes(model.getvalue())
    return str(path)


def randomize(model):
    """Fresh models have zero biases, unit norms and an even mix of layers, all of which would hide mistakes."""
    for name, parameter in model.named_parameters():
        # Large biases would drown the input, and then a wrong token would hardly move the score.
        spread = 0.5 if parameter.dim() == 2 else 0.1
        parameter.data.normal_(1 if name.endswith(("LayerNorm.weight", "gamma")) else 0, spread)
    return model.eval()


def record_bleurt(folder, pieces, **settings):
    tokenizer = BleurtSPTokenizer(pieces)
    config = BleurtConfig(vocab_size=len(tokenizer), max_position_embeddings=48, **SIZES, **settings)
    randomize(BleurtForSequenceClassification(config)).save_pretrained(folder, safe_serialization=not settings)
    tokenizer.save_pretrained(folder)

    _, translations, references = map(list, zip(*TRIPLES, strict=True))
    inputs = BleurtTokenizer.from_pretrained(folder)(
        references, translations, padding=True, truncation=True, max_length=48, return_tensors="pt"
    )
    return BleurtForSequenceClassification.from_pretrained(folder).eval()(**inputs).logits[:, 0].tolist()


def write_xlmr(folder, pieces):
    """What COMET reads of its encoder's repository."""
    tokenizer = transformers.XLMRobertaTokenizerFast(vocab_file=pieces)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 50, "type_vocab_size": 1}
    transformers.XLMRobertaConfig(layer_norm_eps=1e-5, **sizes, **SIZES).save_pretrained(folder)
    return tokenizer


def record_comet(folder, kind, published=None, **settings):
    """`published` changes hparams.yaml only, as Unbabel did to mend CometKiwi."""
    folder.mkdir()
    with contextlib.chdir(folder):
        model = kind(pretrained_model="../xlm-roberta", load_pretrained_weights=False, hidden_sizes=[6, 4], **settings)
        # Sparsemax drops one of these, and keeps two.
        for scalar, value in zip(randomize(model).layerwise_attention.scalar_parameters, (1, -1, 0.6), strict=True):
            scalar.data.add_(value)
        trainer = pytorch_lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.strategy.connect(model)
        trainer.save_checkpoint("checkpoints/model.ckpt")
        save_hparams_to_yaml("hparams.yaml", dict(model.hparams) | (published or {}))

        samples = [{"src": source, "mt": translation, "ref": reference} for source, translation, reference in TRIPLES]
        model = comet.load_from_checkpoint(folder / "checkpoints" / "model.ckpt")
        return model.predict(samples, batch_size=4, gpus=0, num_workers=0, progress_bar=False).scores


def record_embedding(folder, scratch, tokenizer, kind, rest, prompt=None, **settings):
    config = kind.config_class(vocab_size=len(tokenizer), max_position_embeddings=50, **SIZES)
    kind(config).save_pretrained(body := scratch / folder.name)
    tokenizer.save_pretrained(body)
    prompts = {"prompts": {"text": prompt}, "default_prompt_name": "text"} if prompt else {}
    model = SentenceTransformer(modules=[modules.Transformer(str(body), max_seq_length=48), *rest], **prompts)
    randomize(model).save(str(folder), create_model_card=False, safe_serialization=not settings)
    if settings:  # where published models have them; the package now writes them into the tokenizer
        (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return cosines(str(folder))


def cosines(name):
    model = SentenceTransformer(name, device="cpu")
    _, translations, references = map(list, zip(*TRIPLES, strict=True))
    return model.similarity_pairwise(model.encode(translations), model.encode(references)).tolist()


def record(scratch):
    marks = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "pad_piece": "[PAD]", "unk_piece": "[UNK]"}
    pieces = train_pieces(scratch, user_defined_symbols=["[CLS]", "[SEP]", "[MASK]"], **marks)
    scores = {
        "bleurt": record_bleurt(RECORDED / "bleurt", pieces, embedding_size=6),
        "bleurt-unprojected": record_bleurt(RECORDED / "bleurt-unprojected", pieces),
    }

    tokenizer = write_xlmr(RECORDED / "xlm-roberta", train_pieces(scratch))
    sparse, kiwi = {"layer_transformation": "sparsemax"}, {"input_segments": ["mt", "src"]}
    patched = {"layer_transformation": "sparsemax_patch", "word_weights": [0.15, 0.85]}
    tagging = {"word_level_training": True, "word_layer": 2, "cross_entropy_weights": [0.2, 0.3, 0.5]}
    for name, kind, settings in [
        ("comet", RegressionMetric, sparse | {"layer_norm": False}),
        ("comet-softmax-norm", RegressionMetric, {"layer_norm": True, "final_activation": "Sigmoid"}),
        ("comet-kiwi", UnifiedMetric, kiwi | sparse | {"layer_norm": False, "published": patched}),
        ("comet-kiwi-sparsemax-norm", UnifiedMetric, kiwi | sparse | tagging | {"layer_norm": True}),
    ]:
        scores[name] = record_comet(RECORDED / name, kind, **settings)

    scores["embedding"] = record_embedding(
        RECORDED / "embedding", scratch, tokenizer, transformers.XLMRobertaModel, [modules.Pooling(8, "mean")], "Un: "
    )
    rest = [modules.Pooling(8, "cls"), modules.Dense(8, 6, False), modules.Normalize(), modules.Dense(6, 5, True, None)]
    published = {"max_seq_length": 20, "do_lower_case": True}
    scores["embedding-dense"] = record_embedding(
        RECORDED / "embedding-dense", scratch, tokenizer, transformers.BertModel, rest, **published
    )
    return scores


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    shutil.rmtree(RECORDED, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        content = {"packages": {name: version(name) for name in PACKAGES}, "triples": TRIPLES}
        content |= {"tiny": record(Path(scratch)), "hub": {MINILM: cosines(MINILM)}}
    (RECORDED / "scores.json").write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")
