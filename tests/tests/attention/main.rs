//! The shipped attention kernels and their switches, through `tlx_kernels::Attention`.

mod blackwell_forward;
mod blackwell_pair;
mod blackwell_switches;
mod division;
mod hopper_switches;
mod interleaving;
mod known_faults;
mod problems;
mod run;
mod schedules;
mod shapes;
mod short;
mod streams;
mod sweep;
mod teams;
