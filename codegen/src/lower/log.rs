//! Assertions and prints. Both write to host memory, laid out as [`tlx_abi::log`] says: a call
//! such as `vprintf` would make ptxas serialise `wgmma`.

use std::ptr;

use tlx_abi::log::{self, Entry, Kind};
use tlx_ir::{Dtype, Fence, Inst, Kernel, Op, Value};

use super::Lowering;
use crate::dtype::abi_dtype;
use crate::llvm::{Arithmetic, V};

/// Where a kernel reports, and what.
pub(super) struct Log<'c> {
    pub words: V<'c>,
    pub entries: Vec<Entry>,
    /// A variable that counts the prints which the thread has passed, so that the host can put them
    /// in order.
    pub turn: V<'c>,
}

/// The kernel's assertions and prints.
pub(crate) fn log_entries(kernel: &Kernel) -> Vec<Entry> {
    logging(kernel).map(|(_, entry)| entry).collect()
}

fn logging(kernel: &Kernel) -> impl Iterator<Item = (&Inst, Entry)> {
    let insts = kernel.tasks().iter().flat_map(|t| t.body.walk().into_iter().map(move |i| (t, i)));
    insts.filter_map(|(task, inst)| {
        let (kind, text) = match inst.op {
            Op::Assert(_, ref message) => (Kind::Assert, message),
            Op::Print(value, ref label) => {
                let ty = kernel.types[value];
                let shape = ty.shape().unwrap_or_default().to_vec();
                let replicated = task.replicas > 1;
                (Kind::Print { dtype: abi_dtype(ty.dtype()), shape, replicated }, label)
            }
            _ => return None,
        };
        let location = kernel.sites[inst.site].location.to_string();
        Some((inst, Entry::new(kind, text.clone(), task.name.clone(), location)))
    })
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn assert(&self, inst: &Inst, condition: Value) {
        let (e, (log, index)) = (self.e, self.entry_of(inst));
        let holds = self.tile(condition).iter().fold(e.bool(true), |all, &x| e.and(all, x));
        let fails = e.binary(Arithmetic::Xor, holds, e.bool(true));
        e.when(e.call("nvvm.vote.any.sync", fails.get_type(), &[self.all_lanes(), fails]), || {
            let flag =
                e.offset(log.words, Dtype::U32, e.i32(log::flags(&log.entries).start + index));
            e.asm("st.relaxed.sys.global.u32 [$0], 1;", "l", &[], &[flag]);
            self.fence(Fence::System);
            self.target.before_trap(self);
            e.asm("trap;", "", &[], &[]);
        });
    }

    pub(super) fn print(&self, inst: &Inst, value: Value) {
        let (e, (log, index), word) = (self.e, self.entry_of(inst), self.e.ty(Dtype::U32));
        let turn = e.load(word, log.turn, 4);
        e.store(log.turn, e.with(Arithmetic::Add, turn, 1), 4);
        let mut places = vec![e.i32(0)];
        if let Some(shape) = self.kernel.types[value].shape() {
            let layout = self.program.layout(value);
            let own = self.coordinates(&layout.thread, shape.len());
            places = Vec::from_iter(layout.registers().map(|at| {
                (0..shape.len()).fold(e.i32(0), |sum, axis| {
                    let along = e.with(Arithmetic::Add, own[axis], at[axis]);
                    e.add(sum, e.with(Arithmetic::Mul, along, shape.stride(axis)))
                })
            }));
        }
        let [x, y, z] = ["ctaid.x", "ctaid.y", "ctaid.z"].map(|name| self.special(name));
        let y_and_z = e.add(y, e.with(Arithmetic::Shl, z, 16));
        e.when(self.acts_for(value), || {
            let reserve = "atom.relaxed.gpu.global.add.u64 $0, [$1], $2;";
            let count = e.int(Dtype::U64, places.len() as i64);
            let first = e.asm(reserve, "=l,l,l", &[count.get_type()], &[log.words, count])[0];
            let room = e.int(Dtype::U64, log::RECORDS as i64 - places.len() as i64);
            e.when(e.compare(inkwell::IntPredicate::SLE, first, room), || {
                let first = e.resize(first, false, Dtype::U32);
                for (i, (&place, &element)) in places.iter().zip(self.tile(value)).enumerate() {
                    let [low, high] = self.bits(element, self.dtype(value));
                    let fields =
                        [e.i32(index + 1), x, y_and_z, self.place.replica, turn, place, low, high];
                    let record = e.with(Arithmetic::Add, first, i + 1);
                    let start = e.with(Arithmetic::Mul, record, log::RECORD_WORDS);
                    let address = e.offset(log.words, Dtype::U32, start);
                    for (half, fields) in fields.chunks(4).enumerate() {
                        e.store(e.offset_bytes(address, 16 * half), e.vector(fields), 16);
                    }
                }
            });
            // The records must outlive a trap.
            self.fence(Fence::System);
        });
    }

    fn entry_of(&self, inst: &Inst) -> (&Log<'c>, usize) {
        let index = logging(self.kernel).position(|(other, _)| ptr::eq(other, inst));
        self.log.as_ref().zip(index).expect("the kernel's entries were listed")
    }

    /// The low and the high word of an element.
    fn bits(&self, element: V<'c>, dtype: Dtype) -> [V<'c>; 2] {
        let e = self.e;
        let whole = if dtype.is_half() { Dtype::U16 } else { Dtype::U32 };
        let integer = if dtype.is_float() { e.bitcast(element, e.ty(whole)) } else { element };
        let wide = e.resize(integer, false, Dtype::U64);
        let words = e.elements(e.bitcast(wide, e.repeated(e.ty(Dtype::U32), 2)));
        [words[0], words[1]]
    }
}
