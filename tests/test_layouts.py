"""Layout detection and validation of labeled data sets."""

import json

import pytest
from miniatures import create_mask, create_surface, save_image, write_category

from coevoad import CoevoadError, read_dataset

DEFECT_BOX = (8, 8, 30, 30)
DEFAULT_COUNTS = {"good": 1, "defective": 1, "masks": 1}
VISA_SPLIT = """object,split,label,image,mask
pcb1,train,normal,pcb1/Data/Images/Normal/0.JPG,
pcb1,test,normal,pcb1/Data/Images/Normal/1.JPG,
pcb1,test,anomaly,pcb1/Data/Images/Anomaly/0.JPG,pcb1/Data/Masks/Anomaly/0.png
"""


def write_files(root, image_names, mask_names=(), empty_mask_names=()):
    for name in image_names:
        save_image(root / name, create_surface())
    for name in (*mask_names, *empty_mask_names):
        save_image(root / name, create_mask(DEFECT_BOX, value=255 * (name in mask_names)))
    return root


def write_visa(root, split_text=VISA_SPLIT):
    image_names = [f"pcb1/Data/Images/{name}.JPG" for name in ("Normal/0", "Normal/1", "Anomaly/0")]
    write_files(root, image_names, ["pcb1/Data/Masks/Anomaly/0.png"])
    (root / "split_csv").mkdir()
    (root / "split_csv/1cls.csv").write_bytes(split_text.encode())
    return root


def assert_single_category(root, layout, name, class_name, counts=DEFAULT_COUNTS, reference_count=1):
    dataset = read_dataset(root)
    assert dataset.summarize() == {"layout": layout, "categories": {name: counts}, "problems": []}
    (category,) = dataset.parts
    assert (category.class_name, len(category.reference_paths)) == (class_name, reference_count)


def test_mvtec_is_read_from_category_directory_and_from_its_parent(tmp_path):
    directory = write_category(tmp_path / "nut", 0, 1, 1, 1)
    (directory / "test/.ipynb_checkpoints").mkdir()
    (directory / "test/good/._0.png").write_bytes(b"not an image")
    assert_single_category(directory, "mvtec", "nut", "nut")
    assert_single_category(tmp_path, "mvtec", "nut", "nut")


@pytest.mark.parametrize(("normal", "anomalous"), [("good", "bad"), ("OK", "NG"), ("normal", "anomaly")])
@pytest.mark.parametrize("mask_pattern", [None, "masks/a.png", "ground_truth/{}/a_mask.png", "{}/a_mask.png"])
def test_labeled_directories_are_read_with_any_mask_location(tmp_path, normal, anomalous, mask_pattern):
    mask_names = [mask_pattern.format(anomalous)] if mask_pattern else []
    root = write_files(tmp_path / "lid", [f"{normal}/a.png", f"{anomalous}/a.jpg"], mask_names)
    assert_single_category(root, "folders", "lid", "lid", DEFAULT_COUNTS | {"masks": len(mask_names)}, 0)


def test_btad_layout_is_detected(tmp_path):
    write_files(
        tmp_path / "BTech_Dataset_transformed/03",
        ["train/ok/0.bmp", "test/ok/0.bmp", "test/ko/0.bmp"],
        empty_mask_names=["ground_truth/ko/0.bmp"],
    )
    assert_single_category(tmp_path, "btad", "03", "metal")


def test_dtd_synthetic_layout_is_detected(tmp_path):
    write_category(tmp_path / "Woven_001", 0, 1, 1, 1)
    assert_single_category(tmp_path, "dtd-synthetic", "Woven_001", "woven")


def test_ksdd_layout_is_detected(tmp_path):
    write_files(tmp_path, ["kos01/Part0.jpg", "kos01/Part1.jpg"], ["kos01/Part0_label.bmp"], ["kos01/Part1_label.bmp"])
    assert_single_category(tmp_path, "ksdd", "kolektor_sdd", "commutator", reference_count=0)


def test_ksdd2_reader_skips_duplicate_file(tmp_path):
    image_names = ["train/10301.png", "train/10301 (copy).png", "train/10302.png", "test/20000.png", "test/20001.png"]
    empty_mask_names = ["train/10301_GT.png", "train/10301_GT (copy).png", "test/20000_GT.png"]
    write_files(tmp_path, image_names, ["test/20001_GT.png", "train/10302_GT.png"], empty_mask_names)
    assert_single_category(tmp_path, "ksdd2", "ksdd2", "metal")


def test_dagm_layout_is_detected(tmp_path):
    image_names = ["Train/0576.PNG", "Test/0001.PNG", "Test/0002.PNG"]
    write_files(tmp_path / "Class1", image_names, ["Test/Label/0002_label.PNG"])
    (tmp_path / "Class1/Test/Label/Labels.txt").write_text("1")
    assert_single_category(tmp_path, "dagm", "Class1", "fabric")


def test_rsdd_layout_is_detected(tmp_path):
    write_files(tmp_path / "Type-I RSDDs dataset", ["Rail surface images/rail_1.jpg"], ["GroundTruth/rail_1.jpg"])
    assert_single_category(tmp_path, "rsdd", "Type-I RSDDs dataset", "metal", DEFAULT_COUNTS | {"good": 0}, 0)


def test_meta_json_layout_is_detected(tmp_path):
    write_files(tmp_path, ["a.png", "b.png", "c.png"], ["m.png"])
    normal = {"img_path": "a.png", "mask_path": "", "anomaly": 0}
    anomalous = {"img_path": "b.png", "mask_path": "m.png", "anomaly": 1}
    splits = {"train": {"lid": [normal | {"img_path": "c.png"}]}, "test": {"lid": [normal, anomalous]}}
    (tmp_path / "meta.json").write_text(json.dumps(splits))
    assert_single_category(tmp_path, "meta.json", "lid", "lid")


@pytest.mark.parametrize(
    "split_text",
    [
        VISA_SPLIT,
        "\ufeff" + VISA_SPLIT.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        "Our split\n\n" + VISA_SPLIT.replace(",", " , ").replace("anomaly", "Anomaly") + ",,,,\n",
        VISA_SPLIT.replace(",", "\t").replace("object", "Object"),
    ],
    ids=["original", "windows", "padded", "tabs"],
)
def test_visa_split_is_read_in_any_csv_dialect(tmp_path, split_text):
    assert_single_category(write_visa(tmp_path, split_text), "visa", "pcb1", "printed circuit board")
    assert_single_category(tmp_path / "pcb1", "visa", "pcb1", "printed circuit board")


def test_invalid_split_row_is_reported_with_line_number(tmp_path):
    with pytest.raises(CoevoadError, match=r"line 4.*maybe"):
        read_dataset(write_visa(tmp_path, VISA_SPLIT.replace("anomaly", "maybe")))


def test_inconsistent_category_spelling_is_rejected(tmp_path):
    with pytest.raises(CoevoadError, match="line 3: the object is 'pcb1', but 'PCB1'"):
        read_dataset(write_visa(tmp_path, VISA_SPLIT.replace("pcb1,train", "PCB1,train")))


def test_missing_and_wrongly_sized_masks_are_reported(tmp_path):
    write_category(tmp_path, 0)
    (tmp_path / "ground_truth/spot/1_mask.png").unlink()
    save_image(tmp_path / "ground_truth/spot/2_mask.png", create_mask(DEFECT_BOX, 50, 60))
    with pytest.raises(CoevoadError, match=r"(?s)1\.png has no mask.*2_mask\.png is 50 x 60"):
        read_dataset(tmp_path).validate()


def test_mask_of_another_defect_type_is_not_matched(tmp_path):
    write_files(write_category(tmp_path, 0), ["test/dent/0.png"])
    assert "has no mask" in read_dataset(tmp_path).problems[0]


def test_directory_with_unknown_label_is_reported(tmp_path):
    assert "unsorted" in read_dataset(write_files(tmp_path, ["good/a.png", "unsorted/a.png"])).problems[0]


@pytest.mark.parametrize(
    ("layout", "category_count", "label_counts"), [("visa", 12, [962, 1200]), ("dagm", 1, [3, 2]), ("ksdd", 1, [7, 1])]
)
def test_excerpts_of_real_datasets_have_expected_counts(real_data, layout, category_count, label_counts):
    dataset = read_dataset(real_data / "layouts" / layout)
    totals = [sum(category.count_samples()[label] for category in dataset.parts) for label in ("good", "defective")]
    assert (dataset.layout, len(dataset.parts), totals) == (layout, category_count, label_counts)
