"""An optional section of the model, as a new kind of attention has: rows in the tables suffice."""

from dataclasses import dataclass, replace

import pytest

from configurator.fields import Checked, rarely_set
from configurator.megatron.flags import spelled
from configurator.megatron.releases import OLDEST
from configurator.megatron.setting import Setting
from configurator.megatron.settings import SETTINGS
from configurator.megatron.support import core_obstacles, model_obstacles
from configurator.recipes.schema import Model
from configurator.review.flags import Flags
from configurator.review.settings import read_section
from tests.support.real_megatron.jobs import job


@dataclass(frozen=True, kw_only=True)
class Latent(Checked):
    kv_rank: int


@dataclass(frozen=True, kw_only=True)
class LatentModel(Model):
    latent: Latent | None = rarely_set(None)


ROWS = (
    Setting("multi_latent_attention", "model.latent", sections=""),
    Setting("kv_lora_rank", "model.latent.kv_rank", sections=""),
)


def recipe_with(latent):
    recipe = replace(job("llama3_8b"))
    object.__setattr__(recipe, "model", LatentModel(**vars(recipe.model), latent=latent))
    return recipe


def add_rows(monkeypatch):
    for row in ROWS:
        monkeypatch.setitem(SETTINGS, row.field, row)


def test_it_is_an_obstacle_for_each_engine_that_has_no_row_for_it(monkeypatch):
    plain, latent = recipe_with(None), recipe_with(Latent(kv_rank=512))
    assert model_obstacles(plain) == core_obstacles(plain.model) == []
    assert model_obstacles(latent) == ["Megatron-LM has no flag for model.latent"]
    add_rows(monkeypatch)
    assert model_obstacles(latent) == []
    assert core_obstacles(latent.model) == ["megatron-core has no setting for model.latent"]


@pytest.mark.parametrize(
    ("latent", "flags"),
    [
        (None, {}),
        (Latent(kv_rank=512), {"--multi-latent-attention": (), "--kv-lora-rank": ("512",)}),
    ],
)
def test_its_rows_write_and_read_its_flags(monkeypatch, latent, flags):
    add_rows(monkeypatch)
    recipe = recipe_with(latent)
    config = {row.field: row.value_in(recipe) for row in ROWS}
    written = {flag: x for flag, x in spelled(ROWS, config, OLDEST).items() if x}
    assert {flag: () if x is True else (str(x),) for flag, x in written.items()} == flags
    read = read_section(Flags(flags, {}, OLDEST), "model", LatentModel, vars(recipe.model))
    assert read["latent"] == (latent and vars(latent))
