"""The nine data sets of the cross-domain few-shot benchmark."""

from dataclasses import dataclass
from pathlib import Path

from dnc_ext.data.benchmarks import annotated, class_trees
from dnc_ext.data.listing.entries import ListedSource
from dnc_ext.errors import InputError, in_context, warn


@dataclass(frozen=True)
class Benchmark:
    title: str
    read: class_trees.Reader
    images: int
    layout: str

    def source(self, root: Path) -> ListedSource:
        what = f"cannot read {self.title} from {root}: "
        with in_context(what, f"; the folder must hold {self.layout}"):
            if not root.is_dir():
                raise InputError("there is no such folder")
            source = self.read(root.absolute())
            if not source.names:
                raise InputError("it has no images")
        if len(source.names) != self.images:
            warn(
                f"{root} has {len(source.names):,} images, but the benchmark's {self.title} has "
                f"{self.images:,}, so splits and accuracies differ from the published ones"
            )
        return source


# Their published 20% lists are the end of the shuffle, not the start.
LAST_FIFTH = ("chestx", "isic", "eurosat", "cropdisease")
BENCHMARKS = {
    "chestx": Benchmark(
        "ChestX",
        annotated.chestx,
        25_848,
        "Data_Entry_2017.csv, and images/*.png or images_001/images/*.png to images_012/",
    ),
    "isic": Benchmark(
        "ISIC",
        annotated.isic,
        10_015,
        "ISIC2018_Task3_Training_GroundTruth.csv and ISIC2018_Task3_Training_Input/*.jpg",
    ),
    "eurosat": Benchmark(
        "EuroSAT",
        class_trees.named(class_trees.EUROSAT, "2750", "EuroSAT/2750", "EuroSAT_RGB"),
        27_000,
        "2750/AnnualCrop/AnnualCrop_1.jpg and so on, for 10 classes",
    ),
    "cropdisease": Benchmark(
        "CropDisease",
        class_trees.matching("*___*", "dataset/train", "train"),
        43_456,
        "dataset/train/Apple___Apple_scab/*.JPG and so on, for 38 classes",
    ),
    "cub": Benchmark(
        "CUB",
        class_trees.matching("[0-9][0-9][0-9].*", "CUB_200_2011/images", "images"),
        11_788,
        "CUB_200_2011/images/001.Black_footed_Albatross/*.jpg and so on, for 200 classes",
    ),
    "cars": Benchmark(
        "Cars",
        annotated.cars,
        16_185,
        "cars_annos.mat and car_ims/*.jpg; or cars_train/, cars_test/, "
        "devkit/cars_train_annos.mat and cars_test_annos_withlabels.mat",
    ),
    "places": Benchmark(
        "Places",
        class_trees.places,
        27_440,
        "places365_standard/train/amusement_arcade/*.jpg and so on, for the benchmark's 16 classes",
    ),
    "plantae": Benchmark(
        "Plantae",
        class_trees.named(class_trees.PLANTAE, "train_val2018/Plantae", "Plantae"),
        26_650,
        "iNaturalist 2018's train_val2018/Plantae/5265/*.jpg and so on, for its 69 largest plants",
    ),
    "miniimagenet": Benchmark(
        "miniImageNet",
        class_trees.miniimagenet,
        38_400,
        "train/n01532829/*.jpg or images/n01532829*.jpg and so on, for the 64 training classes",
    ),
}
