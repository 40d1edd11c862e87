import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers

from inrole.cli import main
from inrole.evaluation.scoring import Scorer, Scoring
from inrole.evaluation.vector_file import FileVectors
from inrole.models import ModelVectors, NliJudge

ROWS = [
    {"prediction": "i like green tea", "reference": "i like black tea a lot", "persona": ["i like tea", "a cat"]},
    {"prediction": "tea tea is good", "reference": "the tea is good", "persona": ["no rain"]},
    {"prediction": "", "reference": "not today", "persona": ["you sing"]},
]


def run_score_command(capsys, name, text, *flags):
    Path(name).write_text(text, "utf-8")
    main(["score", name, "--json", *flags])
    return json.loads(capsys.readouterr().out)


def to_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_score_starts_without_transformers_and_lightning():
    Path("p.jsonl").write_text(to_jsonl(ROWS))
    code = "import sys; from inrole.cli.main import main; main(['score', 'p.jsonl', '--json']); print(*sys.modules)"
    result, loaded = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert not {"transformers", "lightning", "torchmetrics", "matplotlib"} & {*loaded.split()}
    assert all(0 < json.loads(result)[name] < 1 for name in ("bleu1", "bleu2", "rouge_l", "f1", "p_f1"))


def test_csv_and_json_give_same_scores_as_jsonl(capsys):
    expected = run_score_command(capsys, "p.jsonl", to_jsonl(ROWS))
    table = "".join(
        f'{row["prediction"]};{row["reference"]};"{chr(10).join(row["persona"])}"\r\n;;\r\n' for row in ROWS
    )
    assert run_score_command(capsys, "p.csv", "\ufeffMy run\r\nPrediction;Reference ;PERSONA\r\n" + table) == expected
    assert run_score_command(capsys, "p.json", json.dumps(ROWS)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", to_jsonl([ROWS[0], {"prediction": "a"}]), "line 2: `reference` is missing"),
        ("p.jsonl", to_jsonl([ROWS[0] | {"prediction": None}]), "line 1: `prediction` is missing or null"),
        ("p.jsonl", to_jsonl([ROWS[0] | {"reference": ["a", "b"]}]), "`reference` must be a text"),
        ("p.jsonl", to_jsonl(ROWS) + '{"prediction": "cut', "line 4: not JSON"),
        ("p.jsonl", "\n", "holds no predictions"),
        ("p.csv", "output,target\na,b\n", "no line names the columns prediction and reference"),
    ],
)
def test_invalid_file_error_names_file_and_line(capsys, name, text, message):
    with pytest.raises(SystemExit):
        run_score_command(capsys, name, text)
    error = capsys.readouterr().err
    assert name in error and message in error


def test_options_add_scores_and_show_in_the_signature(capsys, bert):
    tiny.write_jsonl(Path("train.jsonl"), [tiny.Dialogue([], ["tea tea is good", "I like green tea"])])
    result = run_score_command(
        capsys, "p.jsonl", to_jsonl(ROWS), "--train", "train.jsonl", "--embeddings", bert, "--tokenisation=spaces"
    )
    assert result["copied"] == pytest.approx(1 / 3) and 0 < result["embedding_greedy"] < 1
    assert result["signature"].items() >= {"embeddings": bert, "tokenisation": "spaces", "count": 3}.items()


def test_file_vectors_parse_and_validate_text_format():
    with gzip.open("v.txt.gz", "wt", encoding="utf-8") as file:
        file.write("5 2\r\nTea 9 9 \r\ntea 1 2\r\n\r\n. . . 7 7\r\nParis 3 4\r\n茶 5 6\r\n")
    vectors = FileVectors("v.txt.gz")
    assert vectors(["tea"]).tolist() == [[1, 2]]
    assert vectors(["paris", "tea", "茶", ".", "x"]).tolist() == [[3, 4], [1, 2], [5, 6], [0, 0], [0, 0]]
    with pytest.raises(ValueError, match="none of the 1 words"):
        vectors(["x"])
    Path("short.txt").write_text("a 1 2 3\nb 1 2\n")
    with pytest.raises(ValueError, match="line 2 is not a word and its vector"):
        FileVectors("short.txt")(["b"])


def test_model_vectors_average_token_embeddings(bert):
    embedding = transformers.AutoModel.from_pretrained(bert).get_input_embeddings()
    tokenizer = tiny.create_tokenizer()
    expected = [embedding(torch.tensor(tokenizer.encode(f" {word}"))).mean(0) for word in ("cat", "zebra")]
    torch.testing.assert_close(ModelVectors(bert)(["cat", "zebra"]), torch.stack(expected))


def save_judge(bert, directory, labels, rows=(0, 1, 2)):
    torch.manual_seed(1)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(bert, id2label=dict(enumerate(labels)))
    network.classifier.weight.data = torch.randn(3, 16)[list(rows)]
    network.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(directory)
    return network.eval()


def test_judge_maps_labels_by_name(bert):
    network = save_judge(bert, "one", ["contradiction", "neutral", "entailment"])
    save_judge(bert, "other", ["ENTAILMENT", "CONTRADICTION", "NEUTRAL"], (2, 0, 1))
    replies, sentences = ([dialogue.turns[i] for dialogue in tiny.generate_dialogues(40)] for i in (0, 1))
    tokenizer = transformers.AutoTokenizer.from_pretrained("one")
    pairs = zip(replies, sentences, strict=True)
    expected = [int(network(**tokenizer(*pair, return_tensors="pt")).logits.argmax()) - 1 for pair in pairs]
    assert NliJudge("one")(replies, sentences).tolist() == expected and len({*expected}) > 1
    assert NliJudge("other", reply_first=False)(sentences, replies).tolist() == expected
    assert Scorer(Scoring(judge="other")).build_signature(ROWS)["judge"] == "other (reply_first)"
    save_judge(bert, "nameless", ["LABEL_0", "LABEL_1", "LABEL_2"])
    with pytest.raises(ValueError, match="set `id2label`"):
        NliJudge("nameless")


def test_trivial_baselines_are_scored_without_model():
    rows = [row | {"query": row["reference"]} for row in ROWS]
    baselines = Scorer().score_trivial_baselines(rows, ["zebra", "i like tea", "i like rain", "tea"])
    assert baselines["constant reply"]["reply"] == "i like tea" and baselines["echo the query"]["scores"]["bleu2"] == 1
    assert baselines["copy a sentence"]["scores"]["p_f1"] > 0.8
