//! What a kernel is. Its name is printed from that.

use std::fmt;

use serde::{Deserialize, Serialize};
use tlx_abi::{Bundle, Dtype};

use crate::CacheFormat;

/// All that tells one kernel from the others of its architecture.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelKey {
    pub role: Role,
    /// Makes it the key of a small kernel that goes with that pass.
    pub companion: Option<Companion>,
    /// The name of its variant, or `None` for plain attention.
    pub variant: Option<String>,
    /// Whether it visits only chosen blocks, or helps to choose them.
    pub is_sparse: bool,
    pub scaling: Scaling,
    /// The elements of `q`, or of the tensor that a small kernel works on; `None` if it takes any.
    pub dtype: Option<Dtype>,
    /// The widest head that it takes, or `None` if it takes any.
    pub head_dim: Option<usize>,
    /// The widest values that it takes, if that is not `head_dim`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_dim: Option<usize>,
}

/// What a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Forward,
    /// A forward pass with fewer queries in a tile, which fits some lengths better.
    ForwardSmall,
    /// A forward pass in which two CTAs share each block of keys and values.
    ForwardPair,
    /// Writes dK and dV, and adds dQ to sums in `f32`.
    Backward,
    /// A backward pass in which two CTAs share each tile.
    BackwardPair,
    /// A backward pass for few keys, which finishes dQ itself.
    BackwardShort,
    /// Computes each row's delta, before a backward pass.
    Prepare,
    /// Scales and rounds the sums of dQ.
    Finish,
    /// That, and adds up the parts of dK and dV that split tiles leave.
    FinishSplit,
    /// Zeroes the rows of dQ that [`Role::BackwardShort`] does not write.
    Blank,
    /// Joins outputs over parts of the keys.
    Merge,
    MergeBackward,
    /// Block attention, with the rows of a tile.
    BlockForward(usize),
    BlockBackward(usize),
    /// A forward pass for short sequences, by teams of warps, with the keys of a block.
    TeamForward(usize),
    /// A whole backward pass for those, with the keys of a tile.
    TeamBackward(usize),
    /// A forward pass for few queries, on a cache.
    Decode(CacheFormat),
    /// The same on a latent cache, for more rows than a warp multiplies.
    DecodeWide,
    /// The same for calls that are too short to pay for balancing their sequences.
    DecodeDirect(CacheFormat),
    /// A forward pass for many queries, on the pages of a cache.
    Prefill,
    /// Writes new keys and values into a cache.
    Append(CacheFormat),
    /// Takes the means of blocks of queries and of keys.
    Pool,
    /// Chooses blocks by those means.
    Select,
    /// Makes a mask of a caller's lists of blocks.
    Mark,
    /// Makes bits of a mask with a byte for each score.
    Pack,
    /// Lists the blocks that the built-in masks leave to each tile of so many rows, in any pass.
    Survey {
        is_backward: bool,
        rows: usize,
    },
    /// Lets sinks into the results of a forward pass.
    Sink,
    SinkGradient,
    /// Notes a tensor's centres and rotation, before it is quantised.
    Annotate,
    Quantise,
    Dequantise,
    /// Rounds queries again, as their keys need them.
    Requantise,
    /// Puts the keys' centres back into dQ.
    RestoreDq,
    /// Applies a variant's hook to each vector of a tensor.
    Hook(Hook),
    /// Takes a gradient back through that.
    HookGradient(Hook),
    /// Checks offsets and lengths.
    Guard,
    /// Negates or zeroes a tensor.
    Sign,
}

/// The vectors that a variant may change, outside the pipelines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Query,
    Key,
    Output,
}

impl Hook {
    pub const ALL: [Self; 3] = [Self::Query, Self::Key, Self::Output];

    /// The constant that the passes of a variant with this hook export.
    pub fn flag(self) -> &'static str {
        ["hooks_query", "hooks_key", "hooks_output"][self as usize]
    }
}

/// A small kernel that is made for one pass of one variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Companion {
    /// Holds the variant's statements about blocks against its mask.
    Audit,
    /// Checks that its tables are long enough.
    Tables,
    /// Gives the gradient of its sink.
    Sinks,
    /// Gives the deltas that dropout, or its own normaliser, needs more exactly than the output has them.
    Delta,
    /// Lists the blocks of each tile of a sparse pass.
    List,
    /// Lists them from the variant's own mask.
    Survey,
}

/// What the inputs' elements are multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    None,
    /// An `f32` for each block of rows, or for more.
    Fp8,
    /// A power of two for each 32 elements.
    Mxfp8,
}

impl KernelKey {
    /// A kernel of plain attention that takes any type and head dim.
    pub fn new(role: Role) -> Self {
        Self {
            role,
            companion: None,
            variant: None,
            is_sparse: false,
            scaling: Scaling::None,
            dtype: None,
            head_dim: None,
            value_dim: None,
        }
    }

    /// The widest keys and the widest values that it takes, or `None` if it takes any.
    pub fn dims(&self) -> Option<[usize; 2]> {
        self.head_dim.map(|head_dim| [head_dim, self.value_dim.unwrap_or(head_dim)])
    }

    /// The key that `bundle` was built from, if it has one that this release knows.
    pub fn of(bundle: &Bundle) -> Option<Self> {
        Self::deserialize(bundle.key.as_ref()?).ok()
    }

    /// What a traced kernel carries to its bundle.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a key is plain data")
    }

    #[must_use]
    pub fn with_role(&self, role: Role) -> Self {
        Self { role, ..self.clone() }
    }

    #[must_use]
    pub fn with_companion(&self, companion: Companion) -> Self {
        Self { companion: Some(companion), ..self.clone() }
    }
}

impl Role {
    /// Whether only a backward pass needs it.
    pub fn is_backward(self) -> bool {
        use Role::*;

        matches!(
            self,
            Backward
                | BackwardPair
                | BackwardShort
                | Prepare
                | Finish
                | FinishSplit
                | Blank
                | MergeBackward
                | BlockBackward(_)
                | TeamBackward(_)
                | RestoreDq
                | HookGradient(_)
                | Survey { is_backward: true, .. }
                | SinkGradient
        )
    }

    /// The widest rows that it passes over, given the dims of the keys and of the values.
    pub fn columns(self, [head_dim, value_dim]: [usize; 2]) -> usize {
        match self {
            Self::Prepare => value_dim,
            Self::Finish => head_dim,
            _ => head_dim.max(value_dim),
        }
    }

    /// Whether it is a pipeline of flash attention, which applies a variant.
    pub fn is_pass(self) -> bool {
        use Role::*;

        matches!(
            self,
            Forward
                | ForwardSmall
                | ForwardPair
                | TeamForward(_)
                | Backward
                | BackwardPair
                | BackwardShort
                | TeamBackward(_)
        )
    }

    /// Its words in a kernel's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward | Self::BlockForward(_) | Self::TeamForward(_) => "forward",
            Self::ForwardSmall => "forward_small",
            Self::ForwardPair => "forward_pair",
            Self::Backward | Self::BlockBackward(_) | Self::TeamBackward(_) => "backward",
            Self::BackwardPair => "backward_pair",
            Self::BackwardShort => "backward_short",
            Self::Prepare => "prepare",
            Self::Finish => "finish",
            Self::FinishSplit => "finish_split",
            Self::Blank => "blank",
            Self::Merge => "merge",
            Self::MergeBackward => "merge_backward",
            Self::Decode(_) => "decode",
            Self::DecodeDirect(_) => "decode_direct",
            Self::DecodeWide => "decode_wide",
            Self::Prefill => "prefill",
            Self::Append(_) => "append",
            Self::Pool => "pool",
            Self::Select => "select",
            Self::Mark => "mark",
            Self::Pack => "pack",
            Self::Survey { is_backward: false, .. } => "survey_forward",
            Self::Survey { is_backward: true, .. } => "survey_backward",
            Self::Sink => "sink",
            Self::SinkGradient => "sink_gradient",
            Self::Annotate => "annotate",
            Self::Quantise => "quantise",
            Self::Dequantise => "dequantise",
            Self::Requantise => "requantise",
            Self::RestoreDq => "restore_dq",
            Self::Hook(hook) => ["query", "key", "output"][hook as usize],
            Self::HookGradient(hook) => {
                ["query_gradient", "key_gradient", "output_gradient"][hook as usize]
            }
            Self::Guard => "guard",
            Self::Sign => "sign",
        }
    }

    /// The rows of a tile, if it is one of block attention.
    pub fn block_rows(self) -> Option<usize> {
        match self {
            Self::BlockForward(rows) | Self::BlockBackward(rows) => Some(rows),
            _ => None,
        }
    }
}

impl Companion {
    pub const ALL: [Self; 6] =
        [Self::Audit, Self::Tables, Self::Sinks, Self::Delta, Self::List, Self::Survey];

    /// The last word of its name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Audit => "audit",
            Self::Tables => "tables",
            Self::Sinks => "sinks",
            Self::Delta => "delta",
            Self::List => "list",
            Self::Survey => "survey",
        }
    }
}

impl Scaling {
    /// Its word in a kernel's name.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Fp8 => Some("fp8"),
            Self::Mxfp8 => Some("mxfp8"),
        }
    }
}

/// The kernel's name, such as `attention_forward_bf16_d128` or `decay_sparse_backward_f16_d64_list`.
impl fmt::Display for KernelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::from_iter(self.variant.clone());
        words.extend(self.is_sparse.then(|| "sparse".into()));
        words.extend(self.scaling.name().map(String::from));
        words.extend(self.role.block_rows().map(|rows| format!("block{rows}")));
        if let Role::TeamForward(keys) | Role::TeamBackward(keys) = self.role {
            words.push(format!("team{keys}"));
        }
        words.extend(self.role.cache_format().map(|format| format.name().into()));
        if words.is_empty() {
            words.push("attention".into());
        }
        words.push(self.role.name().into());
        if let Role::Survey { rows, .. } = self.role {
            words.push(format!("rows{rows}"));
        }
        words.extend(self.dtype.map(|dtype| dtype.to_string()));
        words.extend(self.head_dim.map(|head_dim| format!("d{head_dim}")));
        words.extend(self.value_dim.map(|value_dim| format!("v{value_dim}")));
        words.extend(self.companion.map(|companion| companion.name().into()));
        f.write_str(&words.join("_"))
    }
}
