//! The builds of PostgreSQL that are tested, and the data that their clusters start from.

use std::{
    env, fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use super::*;

/// One installed major.
#[derive(Clone, Debug)]
pub struct Postgres {
    pub bin: PathBuf,
    pub major: u32,
}

impl Postgres {
    fn at(bin: PathBuf) -> Self {
        let version = run(Command::new(bin.join("postgres")).arg("--version"));
        let major = version.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        Self { major: major.unwrap().parse().unwrap(), bin }
    }

    /// Those that scripts/test chose, with the distribution's first.
    pub fn all() -> Vec<Self> {
        let bins = env::var_os("PGMEMTRACE_TEST_POSTGRES")
            .map(|bins| env::split_paths(&bins).collect())
            .unwrap_or_else(|| {
                let installed =
                    fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is missing: run scripts/test");
                Vec::from_iter(installed.map(|entry| entry.unwrap().path().join("bin")).max())
            });
        bins.into_iter().map(Self::at).collect()
    }

    /// One of the builds of scripts/fetch-postgres.
    pub fn fetched(build: &str) -> Self {
        let bin = cache().join("postgres").join(build).join("bin");
        Self::at(bin.canonicalize().unwrap_or_else(|_| panic!("{build} is missing: run scripts/test --all")))
    }

    pub fn usual() -> Self {
        Self::all().remove(0)
    }

    /// The distribution's and the newest.
    pub fn usual_and_newest() -> Vec<Self> {
        let mut majors =
            vec![Self::usual(), Self::all().into_iter().max_by_key(|postgres| postgres.major).unwrap()];
        majors.dedup_by_key(|postgres| postgres.major);
        majors
    }

    /// initdb runs once for each build, and then a cluster is unpacked from what it made.
    pub(super) fn template(&self) -> PathBuf {
        static MAKING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = MAKING.lock();
        let templates = cache().join("templates");
        let template = templates.join(self.bin.to_string_lossy().replace('/', "_") + ".tar");
        if !template.exists() {
            fs::create_dir_all(&templates).unwrap();
            let work = tempfile::tempdir_in(&templates).unwrap();
            chown(work.path(), Some(NOBODY), Some(NOBODY)).unwrap();
            let mut initdb = Command::new(self.bin.join("initdb"));
            initdb.uid(NOBODY).gid(NOBODY).current_dir("/").args([
                "-N",
                "-Atrust",
                "-Upostgres",
                "-EUTF8",
                "--no-locale",
                "--wal-segsize=4",
            ]);
            run(initdb.arg(work.path()));
            pack(work.path(), &template);
        }
        template
    }
}

/// A guest unpacks one file several times faster than it copies a data directory.
pub fn pack(data: &Path, archive: &Path) {
    let unfinished = tempfile::NamedTempFile::new_in(archive.parent().unwrap()).unwrap();
    run(Command::new("tar")
        .args(["--numeric-owner", "-cf"])
        .arg(unfinished.path())
        .arg("-C")
        .arg(data)
        .arg("."));
    unfinished.persist(archive).unwrap();
}
