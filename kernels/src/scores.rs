//! What a call does to its scores: nothing, a mixture of the built-in options, or a variant.

use tlx_catalogue::{
    ALIBI, ALIGNED, BIASED, DROPOUT, GENERAL, LEARNING, MASKED, MIXTURE, SOFT_CAP,
};
use tlx_runtime::{Arg, Device, Dtype, Result, Tensor};

use crate::bias::{self, BIAS};
use crate::built::Build;
use crate::checks::{self, refuse};
use crate::own::Arguments;
use crate::problem::{NO_BOUND, Problem};
use crate::sinks::SINKS;
use crate::{Attention, Mask, Variant};

/// The options that change the scores.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scores<'a> {
    pub soft_cap: Option<f32>,
    pub slopes: Option<Tensor<'a>>,
    pub dropout: Option<(f32, Tensor<'a>)>,
    pub bias: Option<Tensor<'a>>,
    /// Whether this is a backward pass that gives the gradient of the bias.
    pub learns_bias: bool,
    pub mask: Option<Mask<'a>>,
    pub chunk: Option<usize>,
    pub sinks: Option<Tensor<'a>>,
    pub variant: Option<(&'a Variant, &'a [(&'a str, Arg<'a>)])>,
    /// Whether an outer call runs the variant's hooks, and has zeroed its tables' gradients.
    pub is_within_hooks: bool,
}

impl<'a> Attention<'a> {
    /// Turns each score into `cap * tanh(score / cap)`. `cap` must be positive.
    pub fn soft_cap(mut self, cap: f32) -> Self {
        self.options.scores.soft_cap = Some(cap);
        self
    }

    /// Lowers each score, after any soft cap, by its head's slope times the distance from its key to
    /// the one that its query stands at. `slopes` is contiguous `f32` of shape `[heads]` or
    /// `[batch, heads]`.
    pub fn alibi<T>(mut self, slopes: Tensor<'a, T>) -> Self {
        self.options.scores.slopes = Some(slopes.untyped());
        self
    }

    /// Zeroes each weight with this `probability`, and scales the others to keep their mean. `seed` is
    /// an `i64` of shape `[1]`, which must be the same in both passes.
    pub fn dropout<T>(mut self, probability: f32, seed: Tensor<'a, T>) -> Self {
        self.options.scores.dropout = Some((probability, seed.untyped()));
        self
    }

    /// Cuts each sequence's keys into chunks of this many, and lets a query see only the one that it
    /// stands in. With 0 there are no chunks.
    pub fn chunk(mut self, keys: usize) -> Self {
        self.options.scores.chunk = Some(keys).filter(|&keys| keys > 0);
        self
    }

    /// Runs the kernels of `variant`, with an argument for each of its fields: a scalar of the field's
    /// type, or a tensor for a table.
    pub fn variant(mut self, variant: &'a Variant, arguments: &'a [(&'a str, Arg<'a>)]) -> Self {
        self.options.scores.variant = Some((variant, arguments));
        self
    }

    /// Whether a [deterministic](Attention::deterministic) pass refuses the gradient of this `name`.
    #[doc(hidden)]
    pub fn gradient_varies(&self, name: &str) -> Result<bool> {
        Ok(Problem::of(self)?.gradient_varies(name))
    }
}

impl<'a> Scores<'a> {
    /// The built-in options that a pipeline applies: the name of each in use, and how that of a field
    /// that takes it starts.
    fn options(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let all = [
            self.soft_cap.map(|_| ("soft_cap", "cap")),
            self.slopes.map(|_| ("slopes", "slopes")),
            self.dropout.map(|_| ("dropout", "dropout")),
            self.chunk.map(|_| ("chunk", "chunk")),
            self.mask.map(|_| ("mask", "mask")),
            self.bias.map(|_| (BIAS, BIAS)),
        ];
        all.into_iter().flatten()
    }

    /// An empty batch has no slopes, yet its padding makes tiles, which must not load any.
    fn readable_slopes(&self) -> Option<Tensor<'a>> {
        self.slopes.filter(|it| !it.is_empty())
    }

    /// The name of the last option in use, which is the one that the fewest kernels take.
    pub fn option(&self) -> Option<&'static str> {
        self.options().last().map(|(option, _)| option)
    }

    /// Whether a score's change depends on the score alone.
    pub fn ignores_positions(&self) -> bool {
        self.variant.is_none() && self.options().all(|(option, _)| option == "soft_cap")
    }

    pub fn check(&self, batch: usize, heads: usize, scale: f32) -> Result<()> {
        if let Some(option) = self.variant.and(self.option()) {
            return Err(refuse(option, "it does not combine with `variant`; make it part of that"));
        }
        let fits = |cap: f32| checks::is_unit(cap) && (scale / cap).is_normal();
        if let Some(cap) = self.soft_cap.filter(|&cap| !fits(cap)) {
            return Err(refuse(
                "soft_cap",
                format!("expected a positive, finite cap, found {cap:?}"),
            ));
        }
        if let Some(slopes) = &self.slopes {
            let shape = &[batch, heads][usize::from(slopes.shape().len() == 1)..];
            checks::expect("slopes", slopes, Dtype::F32, shape)?;
            checks::contiguous("slopes", slopes)?;
        }
        match self.dropout {
            Some((p, _)) if !(0.0..1.0).contains(&p) => {
                Err(refuse("dropout", format!("expected a probability below 1, found {p:?}")))
            }
            Some((_, seed)) => checks::expect("seed", &seed, Dtype::I64, &[1]),
            None => Ok(()),
        }
    }

    /// The tensors that the kernels read.
    pub fn tensors(&'a self) -> impl Iterator<Item = (&'a str, &'a Tensor<'a>)> {
        let own = self.variant.into_iter().flat_map(|(_, given)| given);
        let own = own.filter_map(|(name, arg)| Some((*name, arg.tensor()?)));
        let slopes = self.slopes.iter().map(|slopes| ("slopes", slopes));
        (own.chain(slopes).chain(self.dropout.iter().map(|(_, seed)| ("seed", seed))))
            .chain(self.bias.iter().map(|bias| (BIAS, bias)))
            .chain(self.sinks.iter().map(|sinks| (SINKS, sinks)))
            .chain(self.mask.iter().flat_map(Mask::tensors))
    }

    /// The shipped variants that can apply the built-in options, the fastest first.
    pub fn built_in_variants(&self) -> &'static [Option<&'static str>] {
        let hides = self.mask.is_some() || self.chunk.is_some();
        let is_half = |bias: Tensor| bias.dtype() != Dtype::F32 && !bias.is_empty();
        let is_half_alone = self.bias.is_some_and(is_half) && self.options().count() == 1;
        match (self.soft_cap, self.slopes, self.dropout) {
            _ if is_half_alone && self.learns_bias => &[Some(BIASED), Some(LEARNING)],
            _ if is_half_alone && self.bias.and_then(bias::tiles).is_some() => {
                &[Some(ALIGNED), Some(GENERAL)]
            }
            _ if is_half_alone => &[Some(BIASED), Some(GENERAL)],
            _ if self.learns_bias => &[Some(LEARNING)],
            _ if self.bias.is_some() => &[Some(GENERAL)],
            (None, None, None) if hides => &[Some(MASKED), Some(GENERAL)],
            _ if hides => &[Some(GENERAL)],
            (None, None, None) => &[None],
            (None, Some(slopes), None) if !slopes.is_empty() => {
                &[Some(ALIBI), Some(MIXTURE), Some(GENERAL)]
            }
            (Some(_), None, None) => &[Some(SOFT_CAP), Some(MIXTURE), Some(GENERAL)],
            (None, None, Some(_)) => &[Some(DROPOUT), Some(MIXTURE), Some(GENERAL)],
            _ => &[Some(MIXTURE), Some(GENERAL)],
        }
    }

    /// The variant's launch arguments for `pass`, and for its companions.
    pub fn arguments(
        &self,
        pass: &Build<'a>,
        gradients: &[(&str, Tensor<'a>)],
    ) -> Result<Arguments<'a>> {
        if let Some((_, given)) = self.variant {
            return pass.fields().bind(given, gradients);
        }
        let is_learned = |name| {
            [(BIAS, self.bias), (SINKS, self.sinks)].iter().any(|it| it.0 == name && it.1.is_some())
        };
        if let Some((name, _)) = gradients.iter().find(|(name, _)| !is_learned(*name)) {
            return Err(refuse(
                name,
                "only a bias, sinks and a `variant` have gradients of their own",
            ));
        }
        let has_fields = self.option().is_some() || pass.role.takes_cache();
        let fields = if has_fields { pass.fields().0 } else { Vec::new() };
        // A caller's kernel may lack an option, which it would then ignore.
        for (option, field) in self.options() {
            if fields.iter().all(|it| !it.name.starts_with(field)) {
                return Err(refuse(option, format!("`{}` does not take it", pass.bundle.name)));
            }
        }
        let dbias = gradients.iter().find(|(name, _)| *name == BIAS).map(|(_, sums)| *sums);
        let mut arguments = Vec::new();
        if fields.iter().any(|it| it.name.starts_with("bias_")) {
            arguments = bias::arguments(self.bias, dbias)?;
        }
        // The mask's arguments lie in the scratch, and come with the lists.
        for field in fields
            .iter()
            .filter(|it| !["bias_", "mask_"].iter().any(|part| it.name.starts_with(part)))
        {
            match self.built_in(field.name)? {
                Some(arg) => {
                    field.bind(arg, dbias.filter(|_| field.name == BIAS), &mut arguments)?
                }
                None => field.bind_unused(&mut arguments),
            }
        }
        Ok(arguments)
    }

    /// What the built-in variants take as `field`, or `None` for a table that is not in use.
    fn built_in(&self, field: &str) -> Result<Option<Arg<'a>>> {
        let matrix =
            |it: Tensor<'a>| it.reshape(&[&[1], it.shape()].concat()[it.shape().len() - 1..]);
        Ok(match field {
            "cap" => Some(self.soft_cap.unwrap_or(0.0).into()),
            "alibi" => Some(self.readable_slopes().is_some().into()),
            "slopes" => self.readable_slopes().map(matrix).transpose()?.map(Arg::from),
            "dropout" => Some(self.dropout.map_or(0.0, |(p, _)| p).into()),
            BIAS => self.bias.map(Arg::from),
            "chunk" => Some((self.chunk.map_or(0, |it| it.min(NO_BOUND as usize)) as i32).into()),
            "seed" => self.dropout.map(|(_, seed)| seed.reshape(&[])).transpose()?.map(Arg::from),
            _ => return Err(refuse(field, "the kernel takes it, but the call has no `variant`")),
        })
    }
}

impl<'a> Problem<'a> {
    /// Checks the options that must fit the sizes of the whole problem.
    pub fn check_scores(&self) -> Result<()> {
        let scores = &self.options().scores;
        scores.bias.iter().try_for_each(|bias| bias::check(self, bias))?;
        scores.mask.iter().try_for_each(|mask| mask.check(self))?;
        self.check_sinks()
    }

    /// Whether the gradient of the tensor of this `name` is a sum in no fixed order.
    pub fn gradient_varies(&self, name: &str) -> bool {
        match (name, &self.options().scores) {
            (BIAS, Scores { bias: Some(bias), .. }) => !bias::is_unshared(self, bias),
            (SINKS, Scores { sinks: Some(_), .. }) => false,
            _ => true,
        }
    }

    /// Launches a companion, with a CTA for each query head of each sequence.
    ///
    /// # Safety
    ///
    /// As for [`Build::launch`].
    pub unsafe fn launch_for_each_head(
        &self,
        device: &Device,
        kernel: Build,
        first: &[(&str, Arg)],
        own: &Arguments,
    ) -> Result<()> {
        let ctas = u32::try_from(self.batch * self.q.heads).unwrap_or(u32::MAX);
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { kernel.launch(device, ctas, &[first, &self.arguments(), own].concat()) }
    }
}
