"""A caught error never discards an earlier write silently, on PostgreSQL or MySQL."""

import contextlib

import pytest
from django.db import DatabaseError, IntegrityError, models, transaction

from tests.django.queries import fetch_value


@pytest.fixture(scope="module")
def note_model(django_set_up):
    class Note(models.Model):
        id = models.IntegerField(primary_key=True)

        class Meta:
            app_label = "transactions"
            db_table = "notes"

    return Note


@pytest.fixture(params=["postgresql", "mysql"])
def notes(request, note_model, configure):
    """The manager of a table that has the row 0."""
    if request.param == "mysql":
        request.getfixturevalue("configure_mysql")()
    else:
        configure()
    fetch_value("CREATE TABLE notes (id int PRIMARY KEY)")
    note_model.objects.create(id=0)
    return note_model.objects


def list_ids(notes):
    return sorted(notes.values_list("id", flat=True))


def catch_orm_error(notes):
    with contextlib.suppress(IntegrityError):
        notes.create(id=0)


def catch_sql_error(notes):
    with contextlib.suppress(IntegrityError):
        fetch_value("INSERT INTO notes VALUES (0)")


@pytest.mark.parametrize(
    ("notes", "catch_error"),
    [("postgresql", catch_orm_error), ("postgresql", catch_sql_error), ("mysql", catch_orm_error)],
    indirect=["notes"],
)
def test_atomic_raises_when_caught_error_discards_write(notes, catch_error):
    callbacks = []
    with pytest.raises(DatabaseError, match="rolled back"), transaction.atomic():
        notes.create(id=1)
        transaction.on_commit(lambda: callbacks.append("lost"))
        catch_error(notes)
    with transaction.atomic():
        notes.create(id=2)
    assert (list_ids(notes), callbacks) == ([0, 2], [])


def test_atomic_inside_exception_handler_raises(notes):
    try:
        raise ValueError
    except ValueError:
        with pytest.raises(DatabaseError, match="rolled back"), transaction.atomic():
            notes.create(id=1)
            catch_orm_error(notes)


@pytest.mark.parametrize("catch_error", [catch_orm_error, catch_sql_error])
def test_atomic_without_earlier_write_does_not_raise(notes, catch_error):
    with transaction.atomic():
        assert list_ids(notes) == [0]
        catch_error(notes)
    assert list_ids(notes) == [0]


def test_other_endings_behave_as_in_django(notes):
    with transaction.atomic():
        notes.create(id=1)
        catch_orm_error(notes)
        transaction.set_rollback(True)
    with pytest.raises(IntegrityError), transaction.atomic():
        notes.create(id=2)
        notes.create(id=0)
    with transaction.atomic():
        notes.create(id=3)
        with contextlib.suppress(IntegrityError), transaction.atomic():
            notes.create(id=0)
    transaction.set_autocommit(False)
    notes.create(id=4)
    transaction.rollback()
    transaction.set_autocommit(True)
    assert list_ids(notes) == [0, 3]


@pytest.mark.parametrize("notes", ["postgresql"], indirect=True)
def test_manual_commit_raises_and_drops_callbacks(notes):
    callbacks = []
    transaction.set_autocommit(False)
    with transaction.atomic():
        notes.create(id=1)
        transaction.on_commit(lambda: callbacks.append("lost"))
    catch_sql_error(notes)
    with pytest.raises(DatabaseError, match="rolled back"):
        transaction.commit()
    transaction.commit()
    transaction.set_autocommit(True)
    assert (list_ids(notes), callbacks) == ([0], [])
