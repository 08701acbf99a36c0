use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Arch, Dtype, TileBox, log};

/// The version of the file format that [`Bundle::to_bytes`] writes.
const FORMAT_VERSION: u32 = 3;
/// The wheel needs the higher level, which would slow each edit.
const ZSTD_LEVEL: i32 = if cfg!(debug_assertions) { 3 } else { 16 };

const MAGIC: &[u8; 4] = b"TLXB";

/// One kernel, built for one architecture.
///
/// As a file (`NAME.tlx`) it is the four bytes `TLXB`, the format version, a Zstandard frame of three
/// sections (a JSON header, the PTX and the cubin), and the CRC-32 of all that. The version, the length
/// before each section and the checksum are little-endian `u32`s. Version 2 is not compressed, and
/// version 1 has no checksum either.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bundle {
    /// The kernel's name, which is also its entry point.
    pub name: String,
    /// The architecture that the code is for.
    pub arch: Arch,
    /// The entry point's parameters, in order.
    pub params: Vec<Param>,
    /// What each CTA of a launch takes.
    pub launch: LaunchShape,
    /// What the kernel's `export_constant` calls tell the host, such as the size of a tile.
    pub constants: BTreeMap<String, i64>,
    /// What the kernel's library says that it is.
    #[doc(hidden)]
    pub key: Option<serde_json::Value>,
    /// In a debug build, the waits that can time out. See [`ParamKind::Watchdog`].
    #[doc(hidden)]
    pub wait_sites: Vec<WaitSite>,
    /// The kernel's assertions and prints.
    #[doc(hidden)]
    pub log: Vec<log::Entry>,
    /// The PTX text.
    pub ptx: String,
    /// The assembled code, unless the build had no ptxas.
    pub cubin: Option<Vec<u8>>,
}

/// Serialises a [`Bundle`] without its code, as the header of its file.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Bundle")]
pub struct Header {
    name: String,
    arch: Arch,
    params: Vec<Param>,
    launch: LaunchShape,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    constants: BTreeMap<String, i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<serde_json::Value>,
    wait_sites: Vec<WaitSite>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    log: Vec<log::Entry>,
    #[serde(skip)]
    ptx: String,
    #[serde(skip)]
    cubin: Option<Vec<u8>>,
}

/// The fixed part of a launch; the caller chooses the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaunchShape {
    /// Threads in a CTA.
    pub threads: u32,
    /// Dynamic shared memory of a CTA.
    pub shared_bytes: u32,
    /// CTAs in a cluster, along each axis of the grid.
    pub cluster: [u32; 3],
}

impl LaunchShape {
    /// A launch without clusters.
    pub fn new(threads: u32, shared_bytes: u32) -> Self {
        Self { threads, shared_bytes, cluster: [1; 3] }
    }
}

/// A parameter of the entry point.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Param {
    /// Its name in the kernel's signature.
    pub name: String,
    /// What the host passes for it.
    pub kind: ParamKind,
    /// The argument of the Rust function that it is or lies in, and the fields that lead to it. It is
    /// empty if the runtime adds the parameter, and in a bundle of version 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<String>,
}

impl Param {
    /// A parameter of this name and kind.
    pub fn new(name: impl Into<String>, kind: ParamKind) -> Self {
        Self { name: name.into(), kind, path: Vec::new() }
    }
}

/// What the host passes for a parameter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ParamKind {
    /// A value.
    Scalar(Dtype),
    /// The 64-bit address of elements in global memory.
    Pointer(Dtype),
    /// A 128-byte tensor map, by value.
    TensorMap(TileBox),
    /// An `i32` that the runtime supplies. Two follow each ragged map: its [`steps`].
    ///
    /// [`steps`]: crate::TensorMap::steps
    RaggedStep,
    /// The last parameter of a debug build, which the runtime supplies: the address of one zeroed
    /// `u32` for each of [`Bundle::wait_sites`], in memory that the host can read after a trap.
    /// A wait that lasts too long sets its word; the kernel traps soon after. A kernel with a
    /// [`Bundle::log`] has this parameter in every build, and the words of the [`log`] come first.
    Watchdog,
    /// In an instrumented build, the address of the records of a [`timeline`](crate::timeline) with
    /// these sites. The runtime supplies it, and passes null unless a timeline is wanted.
    Timeline(Vec<WaitSite>),
}

impl ParamKind {
    /// Whether the caller of a launch passes it, and not the runtime.
    pub fn is_given(&self) -> bool {
        !matches!(self, Self::RaggedStep | Self::Watchdog | Self::Timeline(_))
    }
}

/// A place where a kernel waits on a barrier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitSite {
    /// The task that waits.
    pub task: String,
    /// The barrier, by its name in the source.
    pub barrier: String,
    /// The wait's `file:line:column`.
    pub location: String,
}

impl WaitSite {
    /// The wait of `task` on `barrier` at `location`.
    pub fn new(task: String, barrier: String, location: String) -> Self {
        Self { task, barrier, location }
    }
}

/// Why bytes could not be read as a [`Bundle`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BundleError {
    /// The file is of another kind.
    #[error("not a tlx kernel bundle")]
    NotABundle,
    /// The file is from a later release.
    #[error(
        "the bundle has format version {0}, but this release reads up to {FORMAT_VERSION}; upgrade tlx"
    )]
    Version(u32),
    /// The file was cut short or altered.
    #[error("the bundle is damaged ({0}); build it again")]
    Damaged(String),
}

impl Bundle {
    /// A bundle of PTX alone.
    pub fn new(
        name: impl Into<String>,
        arch: Arch,
        params: Vec<Param>,
        launch: LaunchShape,
        ptx: String,
    ) -> Self {
        Self {
            name: name.into(),
            arch,
            params,
            launch,
            constants: BTreeMap::new(),
            key: None,
            wait_sites: Vec::new(),
            log: Vec::new(),
            ptx,
            cubin: None,
        }
    }

    /// The contents of a `.tlx` file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut header = Vec::new();
        Header::serialize(self, &mut serde_json::Serializer::new(&mut header))
            .expect("the header holds plain data");
        let mut sections = Vec::new();
        for section in [&header, self.ptx.as_bytes(), self.cubin.as_deref().unwrap_or_default()] {
            let length = u32::try_from(section.len()).expect("a kernel is smaller than 4 GiB");
            sections.extend(length.to_le_bytes());
            sections.extend(section);
        }
        let frame = zstd::bulk::compress(&sections, ZSTD_LEVEL).expect("any bytes compress");
        let mut bytes = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &frame].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Reads the contents of a `.tlx` file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BundleError> {
        let mut rest = bytes.strip_prefix(MAGIC).ok_or(BundleError::NotABundle)?;
        let version = take_word(&mut rest)?;
        match version {
            1 => {}
            2..=FORMAT_VERSION => {
                let checksum;
                (rest, checksum) =
                    rest.split_last_chunk().ok_or_else(|| damaged("it ends early"))?;
                if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]).to_le_bytes()
                    != *checksum
                {
                    return Err(damaged("its checksum does not match"));
                }
            }
            0 => return Err(damaged("format version 0")),
            later => return Err(BundleError::Version(later)),
        }
        let unpacked =
            (version >= 3).then(|| zstd::decode_all(rest)).transpose().map_err(damaged)?;
        let mut rest = unpacked.as_deref().unwrap_or(rest);
        let mut header = serde_json::Deserializer::from_slice(take_section(&mut rest)?);
        let mut bundle = Header::deserialize(&mut header).map_err(damaged)?;
        header.end().map_err(damaged)?;
        bundle.ptx = str::from_utf8(take_section(&mut rest)?).map_err(damaged)?.to_owned();
        bundle.cubin = Some(take_section(&mut rest)?.to_vec()).filter(|cubin| !cubin.is_empty());
        if rest.is_empty() { Ok(bundle) } else { Err(damaged("bytes follow its last section")) }
    }
}

fn damaged(reason: impl ToString) -> BundleError {
    BundleError::Damaged(reason.to_string())
}

fn take_word(rest: &mut &[u8]) -> Result<u32, BundleError> {
    let (word, tail) = rest.split_first_chunk().ok_or_else(|| damaged("it ends early"))?;
    *rest = tail;
    Ok(u32::from_le_bytes(*word))
}

fn take_section<'a>(rest: &mut &'a [u8]) -> Result<&'a [u8], BundleError> {
    let length = take_word(rest)? as usize;
    rest.split_off(..length).ok_or_else(|| damaged("it ends early"))
}
