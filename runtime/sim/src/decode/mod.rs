//! From the syntax tree to a [`Kernel`]. Whatever is not understood here is an error.

mod compare;
mod convert;
mod copy;
mod float;
mod integer;
mod launch_control;
mod memory;
mod mma;
mod narrow;
mod reader;
mod symbols;
mod sync;
mod tcgen05;
mod tensor_map;
mod wgmma;

use reader::Reader;
use symbols::Symbols;

use crate::error::{Result, bail};
use crate::numeric::Type;
use crate::program::{BoundedIndex, Convergence, Instruction, Kernel, Op, join_points};
use crate::ptx::{Bounds, Entry, File, Source, Statement};

pub fn kernel(source: &Source, file: &File, entry: &Entry) -> Result<Kernel> {
    let mut symbols = Symbols::new(file, entry);
    let mut code = Vec::with_capacity(entry.statements.len() + 1);
    for statement in &entry.statements {
        let decoded = instruction(&mut symbols, statement);
        code.push(decoded.map_err(|error| source.blame(statement.line, error))?);
    }
    code.push(Instruction {
        op: Op::Exit,
        guard: None,
        convergence: Convergence::Any,
        ordering: Default::default(),
        line: entry.statements.last().map_or(1, |last| last.line),
        mnemonic: "exit".into(),
        reads: Box::default(),
        writes: Box::default(),
    });
    Ok(Kernel {
        name: entry.name.to_owned(),
        limits: entry.limits,
        params: symbols.params,
        dynamic_shared: symbols.dynamic_shared,
        local_bytes: symbols.local_bytes,
        register_count: symbols.register_count as usize,
        constants: symbols.constants.into(),
        presets: symbols.presets,
        joins: join_points(&code),
        code,
    })
}

fn instruction<'a>(symbols: &mut Symbols<'a>, statement: &'a Statement<'a>) -> Result<Instruction> {
    let mut reader = Reader::new(symbols, statement);
    let op = match statement.bounds {
        Some(Bounds { name, unit, count, .. }) => {
            let (name, unit, index) = (name.into(), unit.into(), reader.input(Type::B32)?);
            Op::Bounds(Box::new(BoundedIndex { name, unit, count, index }))
        }
        None => operation(&mut reader)?,
    };
    reader.finish(op)
}

fn operation(r: &mut Reader) -> Result<Op> {
    match r.opcode {
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "neg" | "abs" if r.has_float() => {
            float::arithmetic(r)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => {
            float::arithmetic(r)
        }
        "copysign" => float::copysign(r),
        "add" | "sub" | "div" | "rem" | "min" | "max" | "neg" | "abs" => integer::arithmetic(r),
        "mul" | "mad" => integer::multiply(r),
        "and" | "or" | "xor" | "not" | "lop3" => integer::logic(r),
        "shl" | "shr" | "shf" => integer::shift(r),
        "popc" | "clz" | "brev" | "bfind" => integer::count_bits(r),
        "bfe" | "bfi" | "bmsk" | "szext" | "prmt" => integer::bit_field(r),
        "setp" => compare::set_predicate(r),
        "testp" => compare::test(r),
        "selp" => compare::select(r),
        "mov" => convert::mov(r),
        "cvt" => convert::cvt(r),
        "cvta" | "isspacep" | "mapa" | "getctarank" => memory::address_arithmetic(r),
        "ld" | "st" => memory::load_or_store(r),
        "atom" | "red" => memory::atomic(r),
        "ldmatrix" | "stmatrix" => memory::matrix(r),
        "prefetch" | "createpolicy" => memory::cache_hint(r),
        "shfl" | "vote" | "redux" | "elect" | "activemask" => sync::collective(r),
        "bar" | "barrier" => sync::barrier(r),
        "mbarrier" => sync::mbarrier(r),
        "fence" | "membar" => sync::fence(r),
        "setmaxnreg" => sync::register_budget(r),
        "cp" => copy::copy(r),
        "tensormap" => tensor_map::edit(r),
        "clusterlaunchcontrol" => launch_control::operation(r),
        "mma" => mma::mma(r),
        "wgmma" => wgmma::wgmma(r),
        "tcgen05" => tcgen05::tcgen05(r),
        _ => control(r),
    }
}

fn control(r: &mut Reader) -> Result<Op> {
    Ok(match r.opcode {
        "bra" => {
            r.take("uni");
            Op::Branch { targets: [r.label()?].into(), index: None }
        }
        "brx" => {
            r.require(&["idx"])?;
            r.take("uni");
            Op::Branch { index: Some(r.input(Type::B32)?), targets: r.branch_table()? }
        }
        "ret" | "exit" => {
            r.take("uni");
            Op::Exit
        }
        "trap" => Op::Trap,
        "nanosleep" => {
            r.require(&["u32"])?;
            r.input(Type::B32)?;
            Op::Sleep
        }
        // It only counts, for a profiler.
        "pmevent" => {
            r.input(Type::B32)?;
            Op::Nothing
        }
        // Launches run one after another, so every dependency is met.
        "griddepcontrol" => {
            r.one_of(&["wait", "launch_dependents"])?;
            Op::Nothing
        }
        opcode => bail!(Parse, "unknown instruction `{opcode}`"),
    })
}
