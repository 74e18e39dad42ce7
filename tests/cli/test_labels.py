import json

import pytest

import qfx
from qfx.cli.labels import read_labels

TENCH, GOLDFISH, TOILET_TISSUE = "n01440764", "n01443537", "n15075141"  # 0, 1 and 999.


def tree(root, *names):
    files = [root / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return files


def labels(tmp_path, names, text=None, classes=10, use=slice(None)):
    files, path = tree(tmp_path / "images", *names), tmp_path / "labels.txt"
    if text is not None:
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    return read_labels(files[use], tmp_path / "images", None if text is None else path, classes)


@pytest.mark.parametrize(
    ("names", "classes", "expected"),
    [
        (["dog/1.jpg", "cat/1.jpg", "eel/deep/2.jpg"], 3, [1, 0, 2]),
        (["val/dog/1.jpg", "val/cat/1.jpg"], 2, [1, 0]),
        ([f"{TOILET_TISSUE}/7.jpg", f"{GOLDFISH}/7.jpg"], 1000, [999, 1]),
        ([f"{TOILET_TISSUE}/7.jpg", f"{GOLDFISH}/7.jpg"], 1001, [1000, 2]),
        ([f"{TOILET_TISSUE}/7.jpg", f"{GOLDFISH}/7.jpg"], 2, [1, 0]),
        ([f"{GOLDFISH}-goldfish/{TENCH}_1.jpg", f"{TENCH} tench/1.jpg"], 1000, [1, 0]),
        ([f"{GOLDFISH}_12.JPEG", f"ILSVRC2012_val_00000293_{TOILET_TISSUE}.JPEG"], 1000, [1, 999]),
        (["10/a.jpg", "2/a.jpg", "007/a.jpg"], 1000, [10, 2, 7]),
    ],
)
def test_folders_and_names_give_the_class(tmp_path, names, classes, expected):
    assert labels(tmp_path, names, classes=classes) == expected


def test_a_sample_of_the_images_keeps_the_indices_of_the_whole(tmp_path):
    names = ["a/1.jpg", "b/1.jpg", ".cache/1.jpg", "c/1.jpg"]
    assert labels(tmp_path, names, classes=3, use=slice(3, 4)) == [2]
    assert labels(tmp_path, names, "2\n0\n1\n", classes=3, use=slice(3, 4)) == [1]


NAMES = ["a 1.JPEG", "café.jpg", "sub/c.png"]
CSV = "file,label\na 1.JPEG,7\ncafé.jpg,0\nsub/c.png,3\n"
SAVED = {
    "plain": "a 1.JPEG 7\ncafé.jpg 0\nsub/c.png 3",
    "shuffled, with other images": "sub/c.png\t3\nother.jpg\t9\ncafé.jpg\t0\na 1.JPEG\t7\n",
    "label first": "7 a 1.JPEG\n0 café.jpg\n3 sub/c.png\n",
    "csv": CSV,
    "excel": CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CSV.replace("/", "\\").encode("cp1252"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "mac": CSV.replace("é", "e\u0301").replace("\n", "\r"),
    "title and gaps": "Validation set, 2024\n,\n" + CSV.replace("0\n", "0\n\n,\n") + "Total,3\n",
    "quoted": '"a 1.JPEG", "7"\n"café.jpg", "0"\n"sub/c.png", "3"\n',
    "pandas": ",0,1\n0,a 1.JPEG,7.0\n1,café.jpg,0.0\n2,sub/c.png,3.0\n",
    "more columns": "w,file,class name,class\n5,a 1.JPEG,x,7\n5,café.jpg,y,0\n6,sub/c.png,z,3\n",
    "no suffixes": "id,label\nA 1,7\ncafé,0\nc,3\n",
    "elsewhere": "D:\\val\\a 1.jpeg,7\nD:\\val\\café.jpg,0\nD:\\val\\sub\\c.png,3\n",
    "json object": json.dumps(dict(zip(NAMES, [7, 0, 3], strict=True))),
    "json records": json.dumps([{"y": y, "f": f} for f, y in zip(NAMES, [7, 0, 3], strict=True)]),
    "json list": "[7, 0, 3]",
    "labels alone": "label\n7\n0\n3\n",
    "numpy": "7.000000000000000000e+00\n0.000000000000000000e+00\n3.000000000000000000e+00\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_label_file_reads_the_same_however_it_was_saved(tmp_path, form):
    assert labels(tmp_path, NAMES, SAVED[form]) == [7, 0, 3]


def test_a_label_file_may_hold_wordnet_ids_or_names(tmp_path):
    kaggle = f"ImageId,PredictionString\nb,{TOILET_TISSUE} 1 2 30 40\na,{GOLDFISH} 5 6 70 80\n"
    assert labels(tmp_path, ["a.jpg", "b.jpg"], kaggle, 1000) == [1, 999]
    assert labels(tmp_path, ["a.jpg", "b.jpg"], "a.jpg,dog\nb.jpg,cat", 2) == [1, 0]


def test_numbered_files_are_not_taken_for_their_labels(tmp_path):
    assert labels(tmp_path, ["0.png", "1.png", "2.png"], "1,0.png\n2,1.png\n0,2.png") == [1, 2, 0]


@pytest.mark.parametrize(
    "text",
    [
        "zebra\nsea lion\nant\n",
        "n00000003 zebra\nn00000002 sea lion, seal\nn00000001 ant, emmet\n",
        json.dumps({"2": ["n3", "ant"], "0": ["n1", "zebra"], "1": ["n2", "sea_lion"]}),
    ],
)
def test_a_list_of_classes_orders_the_folders(tmp_path, text):
    assert labels(tmp_path, ["ant/x.jpg", "sea_lion/x.jpg"], text, 3) == [2, 1]


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        (["a.jpg", "b.jpg"], None, "not all in class folders"),
        (["cat/a.jpg", "dog/a.jpg"], None, "2 class folders and the model has 10"),
        (["1/a.jpg", "10/a.jpg"], None, "count from 1"),
        ([f"{TENCH}/a.jpg", f"{GOLDFISH}/a.jpg"], None, "not ImageNet's 1000"),
        ([f"{TENCH}_1.jpg", "b.jpg"], None, "b.jpg has no WordNet id"),
        (["a.jpg"], "a.jpg 1\nunused.jpg 10", "Line 2 .* count from 1"),
        (["a.jpg", "b.jpg"], "a.jpg 1", "no line for .*b.jpg"),
        (["a.jpg", "b.jpg"], "a.jpg,1\nb.jpg,", "Line 2 .* label ''"),
        (["a.jpg"], "a.jpg 1.5", "label '1.5'"),
        (["a.jpg"], "a.jpg 1\na.jpg 2", "Lines 1 and 2 .* different labels"),
        (["x/a.jpg", "y/a.jpg"], "a.jpg 1", "fits both"),
        (["x/a.jpg", "y/a.jpg"], "x/a.jpg 1", "no line for .*a.jpg"),
        (["a.jpg"], "a.jpg,3,4", "Columns 2 and 3"),
        (["a.jpg", "b.jpg"], "file,shade,fold\na.jpg,light,0\nb.jpg,dark,1", "'shade' and 'fold'"),
        (["a.jpg", "b.jpg"], "a.jpg,dark,0\nb.jpg,dark,1", "Columns 2 and 3"),
        (["a.jpg", "b.jpg"], "c.jpg 1\nd.jpg 2", "names none of the images"),
        (["a.jpg", "b.jpg"], "", "0 lines"),
        (["2.jpg", "10.jpg"], "1\n3", "no clear order"),
        (["a.jpg"], '{"a.jpg": 1,}', "not valid JSON"),
        (["a.jpg"], b"PK\x03\x04\x14\0\0\0", "not text"),
    ],
)
def test_labels_that_cannot_be_known_are_refused(tmp_path, names, text, message):
    with pytest.raises(qfx.Error, match=message):
        labels(tmp_path, names, text)
