"""What the names of folders and files say: which split they hold, and whether images or labels."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache


def caseless(text: str) -> str:
    """Equal for names that differ only by case, or by how a file system composes accents."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def _set(words: str) -> frozenset[str]:
    return frozenset(caseless(words).split())


_SPLIT_WORDS = {
    "train": _set(
        "train training trainset trainingset trainingsdaten entrenamiento entrainement entraînement apprentissage "
        "treino treinamento addestramento обучение обучающая eğitim 训练 训练集 訓練 訓練集 学習 학습 훈련"
    ),
    "val": _set(
        "val valid validation validate validating valset validationset eval evaluation validierung validacion "
        "validación validacao validação validazione validatie валидация doğrulama 验证 验证集 驗證 驗證集 検証 검증"
    ),
    "test": _set(
        "test testing testset testdaten prueba pruebas teste тест тестовая 测试 测试集 測試 測試集 テスト 테스트"
    ),
    "trainval": _set("trainval"),
}
_IMAGE_WORDS = _set(
    "image images img imgs jpegimages pngimages jpeg photos pictures pics frames bilder fotos imagenes imágenes "
    "imagens immagini изображения 图片 图像 圖片 画像 이미지"
)
_LABEL_WORDS = _set(
    "label labels annotation annotations annots anns ann xml xmls annotationen beschriftungen etiquetas anotaciones "
    "étiquettes anotações annotazioni разметка 标注 标签 標註 ラベル 라벨"
)
_FILLERS = _IMAGE_WORDS | _LABEL_WORDS | _set("instances coco voc yolo obj data set split list json txt")
_BACKGROUND_WORDS = _set("background backgrounds bg negative negatives neg empty")
_UNLABELLED_WORDS = _set("unlabelled unlabeled unannotated todo pending new raw")
_LIST_FOLDERS = _set("imagesets main splits lists")
_NESTED = ({"train", "trainval"}, {"val", "trainval"})


@lru_cache(maxsize=4096)
def _words(name: str) -> frozenset[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return frozenset(re.findall(r"[^\W\d_]+", caseless(spaced)))


def role_of(name: str) -> str | None:
    """train, val, test or trainval, if the name says so: `valid`, `instances_Train2017.json`, `obj_test_data`."""
    roles = {role for role, words in _SPLIT_WORDS.items() if words & _words(name)}
    if roles == {"train", "val"}:
        return "trainval"
    return roles.pop() if len(roles) == 1 else None


def innermost_role(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(role_of, reversed(folders))), None)


def is_plain_split(name: str) -> bool:
    """Whether the name is a split's and no more: `train2017` is, `train_blurred` and `test-project` are not."""
    return role_of(name) is not None and not _words(name).difference(_FILLERS, *_SPLIT_WORDS.values())


def without_split(name: str) -> frozenset[str]:
    """Equal for `train_labels.csv` and `val_labels.csv`."""
    return _words(name).difference(*_SPLIT_WORDS.values())


def is_image_folder(name: str) -> bool:
    return bool(_words(name) & _IMAGE_WORDS) and _words(name) <= _FILLERS


def is_label_folder(name: str) -> bool:
    return bool(_words(name) & _LABEL_WORDS) and _words(name) <= _FILLERS


def is_background_folder(name: str) -> bool:
    return bool(_words(name) & _BACKGROUND_WORDS) and _words(name) <= _FILLERS | _BACKGROUND_WORDS | {"samples"}


def is_unlabelled_folder(name: str) -> bool:
    return bool(_words(name) & _UNLABELLED_WORDS) or _words(name) >= {"to", "label"}


def is_dataset_part(name: str) -> bool:
    """Whether a folder of this name is a part of a dataset, and not a dataset."""
    return is_plain_split(name) or is_image_folder(name) or is_label_folder(name) or caseless(name) in _LIST_FOLDERS


def roles_clash(one: str | None, other: str | None) -> bool:
    """Whether two splits are meant to share no image."""
    return one is not None and other is not None and one != other and {one, other} not in _NESTED
