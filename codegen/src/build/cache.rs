//! Keeps folders of results under a hash of what they were made from.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use super::cargo;

/// The file of an entry that holds the digest of its other files.
const SEAL: &str = "seal";

#[derive(Debug)]
pub(super) enum Cache {
    Lasting(PathBuf),
    Temporary(TempDir),
}

impl Cache {
    /// The cache that all profiles and packages of this program's target folder share.
    pub fn open() -> io::Result<Self> {
        let lasting = cargo::target_folder().map(|target| target.join("tlx-cache"));
        match lasting.filter(|root| fs::create_dir_all(root).is_ok()) {
            Some(root) => Ok(Self::Lasting(root)),
            None => Self::temporary(),
        }
    }

    pub fn temporary() -> io::Result<Self> {
        tempfile::tempdir().map(Self::Temporary)
    }

    pub fn root(&self) -> &Path {
        match self {
            Self::Lasting(root) => root,
            Self::Temporary(root) => root.path(),
        }
    }

    /// Reads the folder for `key`, which `fill` makes if it is missing or damaged.
    pub fn get<T, E: From<io::Error>>(
        &self,
        key: &[&str],
        read: impl Fn(&Path) -> io::Result<T>,
        fill: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<T, E> {
        let entry = self.root().join(digest(key));
        if entry.exists() {
            match check_seal(&entry).and_then(|()| read(&entry)) {
                Ok(found) => {
                    let _ = File::open(&entry).and_then(|f| f.set_modified(SystemTime::now()));
                    return Ok(found);
                }
                Err(_) => _ = fs::remove_dir_all(&entry).or_else(|_| fs::remove_file(&entry)),
            }
        }
        let draft = tempfile::tempdir_in(self.root())?;
        fill(draft.path())?;
        fs::write(draft.path().join(SEAL), seal_of(draft.path())?)?;
        let made = read(draft.path())?;
        // Entries appear whole. If this fails, another process has just made the same one.
        let _ = fs::rename(draft.path(), entry);
        Ok(made)
    }

    /// Drops the entries that were used longest ago, down to `most_bytes`.
    pub fn trim(&self, most_bytes: u64) {
        let mut entries = Vec::from_iter(children(self.root()));
        entries
            .sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|m| m.modified()).ok()));
        let mut bytes = 0;
        for entry in entries {
            bytes += size_of_tree(&entry);
            if bytes > most_bytes {
                let _ = fs::remove_dir_all(entry);
            }
        }
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|child| child.path())
}

fn size_of_tree(path: &Path) -> u64 {
    match path.is_dir() {
        true => children(path).map(|child| size_of_tree(&child)).sum(),
        false => path.metadata().map_or(0, |metadata| metadata.len()),
    }
}

fn check_seal(entry: &Path) -> io::Result<()> {
    let is_whole = fs::read_to_string(entry.join(SEAL))? == seal_of(entry)?;
    if is_whole { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// A digest of the names and contents of all that lies under `path`.
fn seal_of(path: &Path) -> io::Result<String> {
    if !path.is_dir() {
        return Ok(digest(&[fs::read(path)?]));
    }
    let mut parts = Vec::new();
    for child in children(path).filter(|child| !child.ends_with(SEAL)) {
        parts.push(format!("{:?} {}", child.file_name(), seal_of(&child)?));
    }
    parts.sort();
    Ok(digest(&parts))
}

fn digest(parts: &[impl AsRef<[u8]>]) -> String {
    let mut hasher = Xxh3::new();
    for part in parts.iter().map(AsRef::as_ref) {
        hasher.update(&part.len().to_le_bytes());
        hasher.update(part);
    }
    format!("{:032x}", hasher.digest128())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the cache holds for `key`, given that a miss would store `fresh`.
    fn get(cache: &Cache, key: &[&str], fresh: &str) -> String {
        let read = |folder: &Path| fs::read_to_string(folder.join("file"));
        cache.get(key, read, |folder| fs::write(folder.join("file"), fresh)).unwrap()
    }

    #[test]
    fn only_the_same_key_hits() {
        let cache = Cache::temporary().unwrap();
        assert_eq!(get(&cache, &["ab", "c"], "first"), "first");
        assert_eq!(get(&cache, &["ab", "c"], "second"), "first");
        assert_eq!(get(&cache, &["a", "bc"], "third"), "third");
    }

    #[test]
    fn failures_are_not_kept_and_damage_is_mended() {
        let cache = Cache::temporary().unwrap();
        cache.get(&["key"], |_| Ok(()), |_| Err(io::Error::other("no"))).unwrap_err();
        assert_eq!(fs::read_dir(cache.root()).unwrap().count(), 0);
        get(&cache, &["key"], "first");
        fs::write(cache.root().join(digest(&["key"])).join("file"), [0xff]).unwrap();
        assert_eq!(get(&cache, &["key"], "second"), "second");
        assert_eq!(get(&cache, &["key"], "third"), "second");
    }

    #[test]
    fn damage_that_still_reads_is_mended_too() {
        let damages: [fn(&Path) -> io::Result<()>; 5] = [
            |entry| fs::write(entry.join("file"), "fir"),
            |entry| fs::write(entry.join("file"), "firsu"),
            |entry| fs::write(entry.join(SEAL), ""),
            |entry| fs::remove_file(entry.join(SEAL)),
            |entry| fs::remove_dir_all(entry).and_then(|()| fs::write(entry, "")),
        ];
        for damage in damages {
            let cache = Cache::temporary().unwrap();
            get(&cache, &["key"], "first");
            damage(&cache.root().join(digest(&["key"]))).unwrap();
            assert_eq!(get(&cache, &["key"], "second"), "second");
            assert_eq!(get(&cache, &["key"], "third"), "second");
        }
    }

    #[test]
    fn trimming_spares_what_was_used_last() {
        let cache = Cache::temporary().unwrap();
        for key in ["used", "idle"] {
            get(&cache, &[key], "old");
            let entry = File::open(cache.root().join(digest(&[key]))).unwrap();
            entry.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        get(&cache, &["used"], "new");
        cache.trim(size_of_tree(cache.root()) - 1);
        assert_eq!([get(&cache, &["used"], "new"), get(&cache, &["idle"], "new")], ["old", "new"]);
    }
}
