//! Makes PTX explain itself. The simulator and the inspection commands read only this:
//!
//! ```text
//! // tlx.task name=load warps=8..9 registers=24
//! // tlx.buffer name=k space=shared offset=32768 stride=32768 size=32768 stages=2 tile=bf16[128,128]
//! // tlx.barrier name=k.full offset=196608 count=2 signallers=0 waiters=1,2
//! // tlx.named_barrier name=turns id=2 count=2 signallers=1,2 waiters=1,2
//! // tlx.bank_conflict task=1 buffer=sums at=1:80:9 ways=4 instructions=16
//! // tlx.in task=0
//! .loc 2 31 9 // tlx.called_from 1:74:21
//! // tlx.bounds name=k.empty unit=barrier count=2 index=%r7
//! // tlx.does barrier_wait k.empty
//! ```
//!
//! Offsets count bytes of dynamic shared memory, or columns of the CTA's tensor memory. Tasks are
//! numbered from 0, and `tlx.in` without one returns to the code that all of them share. LLVM IR
//! gets `tlx.in` too, and `tlx.at` with a place and its callers.

use std::collections::HashMap;
use std::fmt::Write;

use tlx_ir::{BarriersId, Kernel, Location, Op, SiteId};

use crate::comments::{printable, word};
use crate::lower::{Conflict, Marks};
use crate::plan::{Home, Plan};

/// How the instructions start that take a remark. The rest of an operation only prepares them.
const REMARKABLE: [&str; 15] = [
    "bar.arrive",
    "bar.sync",
    "cp.",
    "ld.shared",
    "ldmatrix",
    "mbarrier.",
    "st.async",
    "st.shared",
    "stmatrix",
    "tcgen05.commit",
    "tcgen05.cp",
    "tcgen05.ld",
    "tcgen05.mma",
    "tcgen05.st",
    "wgmma.mma_async",
];

/// Rewrites `ptx`, whose lines and columns number sites and marks.
pub(crate) fn annotate(ptx: &str, kernel: &Kernel, plan: &Plan, marks: &Marks) -> String {
    let (mut files, mut body) = (Files::default(), Body::default());
    let (mut remark, mut written) = ("", "");
    for line in ptx.lines().skip_while(|line| !line.starts_with(".version")) {
        match Vec::from_iter(line.split_whitespace().take(4))[..] {
            [".loc", _, number, column] => {
                let Some(site) = site_of(number) else { continue };
                let mark = column.parse().ok().and_then(|column| marks.at(column));
                remark = mark.map_or("", |mark| &mark.remark);
                mark.inspect(|mark| body.enter_task(mark.task, "\t//"));
                if body.site.replace(site) == Some(site) {
                    continue;
                }
                written = "";
                let site = &kernel.sites[site];
                body.text += &format!("\t.loc {}", files.place(site.location, " "));
                if !site.callers.is_empty() {
                    let callers =
                        Vec::from_iter(site.callers.iter().map(|&at| files.place(at, ":")));
                    body.text += &format!(" // tlx.called_from {}", callers.join(" "));
                }
                body.text.push('\n');
            }
            [] | [".file" | ".section", ..] | ["//", "begin" | "end", "inline", "asm"] => {}
            [first, ..] => {
                if first.starts_with("$L__BB") {
                    body.start_block();
                }
                let is_remarkable = REMARKABLE.iter().any(|start| first.starts_with(start));
                // The simulator names a wait by the line above it, so each one has its own.
                let is_new = remark != written || remark.contains("barrier_wait ");
                if is_remarkable && is_new && !remark.is_empty() {
                    writeln!(body.text, "\t// tlx.does {}", printable(remark)).unwrap();
                    written = remark;
                }
                body.text.extend([line, "\n"]);
            }
        }
    }
    let mut text = header(kernel, plan);
    for (&(site, task, buffer), Conflict { instructions, ways }) in &marks.conflicts {
        let at = files.place(kernel.sites[site].location, ":");
        let access = format!("task={task} buffer={} at={at}", word(&kernel.buffers[buffer].name));
        writeln!(text, "// tlx.bank_conflict {access} ways={ways} instructions={instructions}")
            .unwrap();
    }
    text += &body.text;
    for (index, file) in files.0.iter().enumerate() {
        writeln!(text, ".file {} {:?}", index + 1, printable(file)).unwrap();
    }
    text
}

/// Puts into comments what the debug locations of `llvm` stand for.
pub(crate) fn annotate_llvm(llvm: &str, kernel: &Kernel, marks: &Marks) -> String {
    let location = |line| {
        let (node, rest) = str::split_once(line, " = !DILocation(line: ")?;
        let (number, rest) = rest.split_once(", column: ")?;
        Some((node, (site_of(number)?, marks.at(rest.split_once(',')?.0.parse().ok()?)?)))
    };
    let locations: HashMap<_, _> = llvm.lines().filter_map(location).collect();
    let mut body = Body::default();
    for line in llvm.lines() {
        let node = line.split_once(", !dbg ").and_then(|(_, rest)| rest.split(',').next());
        if let Some(&(site, mark)) = node.and_then(|node| locations.get(node)) {
            body.enter_task(mark.task, "  ;");
            if body.site.replace(site) != Some(site) {
                let site = &kernel.sites[site];
                let places = [site.location].into_iter().chain(site.callers.iter().copied());
                let places = Vec::from_iter(places.map(|place| place.to_string()));
                writeln!(body.text, "  ; tlx.at {}", places.join(" <- ")).unwrap();
            }
        } else if line.contains("; preds =") {
            body.start_block();
        } else if line == "}" {
            body.enter_task(None, "  ;");
        }
        body.text.extend([line, "\n"]);
    }
    body.text
}

fn site_of(line: &str) -> Option<SiteId> {
    line.parse::<u32>().ok()?.checked_sub(1).map(SiteId::from_u32)
}

/// Code, with a comment wherever it passes to another task.
#[derive(Default)]
struct Body {
    text: String,
    task: Option<usize>,
    site: Option<SiteId>,
    /// Where the basic block starts, until one of its instructions has told whose it is.
    unclaimed: Option<usize>,
}

impl Body {
    fn start_block(&mut self) {
        self.unclaimed = Some(self.text.len());
    }

    fn enter_task(&mut self, task: Option<usize>, comment: &str) {
        let start = self.unclaimed.take().unwrap_or(self.text.len());
        if task != self.task {
            let field = task.map_or(String::new(), |task| format!(" task={task}"));
            self.text.insert_str(start, &format!("{comment} tlx.in{field}\n"));
            self.task = task;
        }
    }
}

/// The source files, numbered from 1 as they come up.
#[derive(Default)]
struct Files(Vec<&'static str>);

impl Files {
    fn place(&mut self, Location { file, line, column }: Location, between: &str) -> String {
        if !self.0.contains(&file) {
            self.0.push(file);
        }
        let number = self.0.iter().take_while(|&&known| known != file).count() + 1;
        format!("{number}{between}{line}{between}{column}")
    }
}

fn header(kernel: &Kernel, plan: &Plan) -> String {
    let mut text = format!("// Compiled by tlx from `{}`.\n", printable(&kernel.name));
    let mut line = |kind: &str, name: &str, fields: String| {
        writeln!(text, "// tlx.{kind} name={} {fields}", word(name)).unwrap();
    };
    for (index, (task, warps)) in kernel.tasks().iter().zip(&plan.warps.tasks).enumerate() {
        let registers = plan.warps.registers_of(index);
        line("task", &task.name, format!("warps={warps:?} registers={registers}"));
    }
    for (id, buffer) in &kernel.buffers {
        let (space, stages, at) = (buffer.space, buffer.stages, plan.memory.buffers[&id]);
        let tile = format!("{}{}", buffer.dtype, buffer.shape).replace(' ', "");
        // Stages that lie in groups are evenly spaced only from one group to the next.
        for first in 0..at.group.min(stages) {
            let (offset, stages) =
                (at.offset + first * at.step, (stages - first).div_ceil(at.group));
            let suffix = if at.group > 1 { format!(".{first}") } else { String::new() };
            let place = format!("offset={offset} stride={} size={}", at.stride, at.size);
            let fields = format!("space={space} {place} stages={stages} tile={tile}");
            line("buffer", &(buffer.name.clone() + &suffix), fields);
        }
    }
    for (id, array) in &kernel.barriers {
        let (kind, place) = match plan.barriers.homes[&id] {
            Home::Memory { offset, .. } => {
                ("barrier", format!("offset={}", plan.memory.barriers + offset))
            }
            Home::Hardware { first_id, .. } => ("named_barrier", format!("id={first_id}")),
        };
        let [signallers, waiters] = [false, true].map(|waits| users(kernel, id, waits));
        let users = format!("signallers={signallers} waiters={waiters}");
        line(kind, &array.name, format!("{place} count={} {users}", array.count));
    }
    text
}

/// The tasks that wait on one of these barriers, or else those that signal one.
fn users(kernel: &Kernel, array: BarriersId, waits: bool) -> String {
    let uses = |op: &Op| {
        op.barrier().is_some_and(|barrier| barrier.array == array)
            && waits == matches!(op, Op::BarrierWait(..) | Op::NamedBarrierWait(_))
    };
    let tasks = kernel.tasks().iter().enumerate();
    let users = tasks.filter(|(_, task)| task.body.walk().iter().any(|inst| uses(&inst.op)));
    Vec::from_iter(users.map(|(index, _)| index.to_string())).join(",")
}
