use std::os::unix::fs::MetadataExt;

use super::*;
use crate::record::format::tests::{page, sample};

/// The sample with the pages of these counts.
fn with_pages(counts: impl IntoIterator<Item = u64>) -> Record {
    Record { marks: counts.into_iter().map(|count| page(count, 3)).collect(), ..sample() }
}

fn file_of(count: u64) -> String {
    page_file(PageName(5, count))
}

fn files(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|it| it != LOCK);
    names.sort();
    names
}

#[test]
fn a_crash_at_any_byte_of_a_write_leaves_the_old_record() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("not/yet/there");
    let (mut store, found) = FileStore::open(&path).unwrap();
    assert_eq!(found, None);
    store.write(&sample()).unwrap();
    drop(store);

    let next = with_pages([4]);
    let new_page = next.marks[0].to_bytes(next.cluster);
    for (name, bytes) in [(file_of(4), new_page), (RECORD.into(), next.outline_bytes())] {
        for written in 0..=bytes.len() {
            fs::write(path.join(format!("{name}{DRAFT}")), &bytes[..written]).unwrap();
            assert_eq!(FileStore::open(&path).unwrap().1, Some(sample()));
        }
    }
    let shorter = Record { sessions: Vec::new(), ..with_pages([3]) };
    FileStore::open(&path).unwrap().0.write(&shorter).unwrap();
    assert_eq!(FileStore::open(&path).unwrap().1, Some(shorter));
    assert_eq!(files(&path), [&file_of(3), RECORD]);
}

#[test]
fn a_page_is_written_once_and_removed_when_no_longer_named() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    fs::write(path.join("marks.1-2"), "not a page's name").unwrap();
    FileStore::open(path).unwrap().0.write(&sample()).unwrap();
    assert_eq!(files(path), [&file_of(1), &file_of(3), "marks.1-2", RECORD]);

    // While it is open, no other file can get its inode.
    let first = File::open(path.join(file_of(3))).unwrap();
    let mut store = FileStore::open(path).unwrap().0;
    for record in [sample(), with_pages(3..20), with_pages([20, 3])] {
        store.write(&record).unwrap();
        assert_eq!(FileStore::peek(path).unwrap(), Some(record));
    }
    assert_eq!(fs::metadata(path.join(file_of(3))).unwrap().ino(), first.metadata().unwrap().ino());
    assert_eq!(files(path), [&file_of(3), &file_of(20), "marks.1-2", RECORD]);
}

#[test]
fn a_write_that_fails_at_a_page_or_at_the_record_leaves_the_old_one() {
    for obstacle in [file_of(3), RECORD.into()] {
        let directory = tempfile::tempdir().unwrap();
        let (path, old) = (directory.path(), with_pages([1]));
        let mut store = FileStore::open(path).unwrap().0;
        store.write(&old).unwrap();
        let obstacle = path.join(obstacle + DRAFT);
        fs::create_dir(&obstacle).unwrap();
        store.write(&with_pages([2, 3])).unwrap_err();
        assert_eq!(FileStore::peek(path).unwrap(), Some(old));

        fs::remove_dir(obstacle).unwrap();
        store.write(&with_pages([1, 3])).unwrap();
        assert_eq!(FileStore::peek(path).unwrap(), Some(with_pages([1, 3])));
        assert_eq!(files(path), [&file_of(1), &file_of(3), RECORD]);
    }
}

#[test]
fn a_page_that_is_wrong_damaged_or_missing_makes_the_record_damaged() {
    let directory = tempfile::tempdir().unwrap();
    let (path, name) = (directory.path(), PageName(5, 1));
    FileStore::open(path).unwrap().0.write(&sample()).unwrap();
    let damage = || match FileStore::open(path) {
        Err(OpenError::Damaged(_, damage)) => Some(damage),
        _ => None,
    };
    let file = path.join(file_of(1));
    fs::copy(path.join(file_of(3)), &file).unwrap();
    assert_eq!(damage(), Some(Damage::WrongPage(name)));
    fs::write(&file, "").unwrap();
    assert_eq!(damage(), Some(Damage::DamagedPage(name)));
    fs::remove_file(&file).unwrap();
    assert_eq!(damage(), Some(Damage::MissingPage(name)));
    assert_eq!(files(path), [&file_of(3), RECORD]);
}

#[test]
fn a_peek_starts_again_when_a_server_removes_a_page_under_it() {
    let directory = tempfile::tempdir().unwrap();
    let (path, old) = (directory.path(), with_pages([1, 2]));
    let mut store = FileStore::open(path).unwrap().0;
    store.write(&old).unwrap();
    // A pipe in place of the first page holds the reader up until the second has gone.
    let first = path.join(file_of(1));
    fs::remove_file(&first).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &first, rustix::fs::Mode::RWXU).unwrap();
    std::thread::scope(|scope| {
        let peek = scope.spawn(|| FileStore::peek(path));
        let mut pipe = File::options().write(true).open(&first).unwrap();
        store.write(&with_pages([1, 3])).unwrap();
        pipe.write_all(&old.marks[0].to_bytes(old.cluster)).unwrap();
        drop(pipe);
        assert_eq!(peek.join().unwrap().unwrap(), Some(with_pages([1, 3])));
    });
}
