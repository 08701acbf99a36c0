//! What a thread knows to have happened, and the messages by which it learns.

use super::clock::Clock;
use crate::program::Scope;

/// A way to memory other than the threads' own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proxy {
    AsyncShared,
    AsyncGlobal,
    TensorMap,
}

#[derive(Clone, Default)]
pub struct Knowledge {
    /// What came before in execution, by any signal at all.
    pub executed: Clock,
    /// The threads' accesses that a release and an acquire have made visible.
    pub visible: Clock,
    /// Further ones, that are visible only if they went to shared memory.
    pub visible_in_shared: Clock,
    /// Those that a fence has also made visible to each [`Proxy`].
    pub fenced: [Clock; 3],
}

impl Knowledge {
    pub fn join(&mut self, other: &Knowledge) {
        self.combine(other, Clock::join);
    }

    pub fn meet(&mut self, other: &Knowledge) {
        self.combine(other, Clock::meet);
    }

    /// What a release passes on that orders only shared memory.
    pub fn restricted_to_shared(&self) -> Self {
        let mut restricted = self.clone();
        restricted.visible_in_shared.join(&std::mem::take(&mut restricted.visible));
        restricted.fenced[Proxy::AsyncGlobal as usize] = Clock::default();
        restricted
    }

    fn combine(&mut self, other: &Knowledge, operation: fn(&mut Clock, &Clock)) {
        operation(&mut self.executed, &other.executed);
        operation(&mut self.visible, &other.visible);
        operation(&mut self.visible_in_shared, &other.visible_in_shared);
        self.fenced.iter_mut().zip(&other.fenced).for_each(|(a, b)| operation(a, b));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CtaId {
    pub cluster: u64,
    pub rank: usize,
}

impl CtaId {
    /// The narrowest scope that holds both.
    pub fn distance(self, other: CtaId) -> Scope {
        match (self.cluster == other.cluster, self.rank == other.rank) {
            (true, true) => Scope::Cta,
            (true, false) => Scope::Cluster,
            (false, _) => Scope::Gpu,
        }
    }
}

/// What the signals on one barrier or flag have said so far.
#[derive(Clone, Default)]
pub struct Message {
    pub executed: Clock,
    releases: Vec<Release>,
}

#[derive(Clone)]
struct Release {
    /// Absent where the releases of several CTAs to the whole GPU have been merged.
    from: Option<CtaId>,
    scope: Scope,
    knowledge: Knowledge,
}

impl Message {
    pub fn release(&mut self, from: CtaId, scope: Scope, knowledge: &Knowledge) {
        self.add(Some(from), scope, knowledge);
    }

    pub fn absorb(&mut self, other: &Message) {
        self.executed.join(&other.executed);
        for Release { from, scope, knowledge } in &other.releases {
            self.add(*from, *scope, knowledge);
        }
    }

    fn add(&mut self, from: Option<CtaId>, scope: Scope, knowledge: &Knowledge) {
        let merges =
            |it: &&mut Release| it.scope == scope && (it.from == from || scope == Scope::Gpu);
        match self.releases.iter_mut().find(merges) {
            Some(release) => {
                release.from = from.filter(|_| release.from == from);
                release.knowledge.join(knowledge);
            }
            None => self.releases.push(Release { from, scope, knowledge: knowledge.clone() }),
        }
    }

    /// Tells a thread of CTA `to`, which acquires in `scope` or else only observes.
    pub fn deliver(&self, to: CtaId, scope: Option<Scope>, knowledge: &mut Knowledge) {
        knowledge.executed.join(&self.executed);
        for release in self.releases.iter().filter(|release| release.reaches(to, scope)) {
            knowledge.join(&release.knowledge);
        }
    }

    /// Whether a later fence could acquire what that delivery leaves out.
    pub fn holds_more_than(&self, to: CtaId, scope: Option<Scope>) -> bool {
        self.releases.iter().any(|it| !it.reaches(to, scope) && it.reaches(to, Some(Scope::Gpu)))
    }
}

impl Release {
    fn reaches(&self, to: CtaId, scope: Option<Scope>) -> bool {
        let needed = self.from.map_or(Scope::Gpu, |from| from.distance(to));
        scope.min(Some(self.scope)) >= Some(needed)
    }
}
