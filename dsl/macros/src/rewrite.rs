//! Walks a function's body once, following its variables and staging its control flow.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    BinOp, Block, Expr, ExprBinary, ExprClosure, ExprForLoop, ExprIf, ExprLet, ExprMatch,
    ExprRange, ExprWhile, FnArg, Ident, Item, ItemMacro, Local, LocalInit, Pat, ReceiverKind,
    Signature, Stmt, parse_quote,
};

use crate::captures::Sharing;
use crate::locals::{Access, Binding, Locals, bindings};
use crate::place::Place;
use crate::{control, names};

/// Methods that only build-time iterators have. A loop over one stays a plain `for`, and so may
/// borrow the variables that its body names.
const ITERATOR_METHODS: [&str; 8] =
    ["copied", "enumerate", "filter", "into_iter", "iter", "iter_mut", "map", "zip"];

/// `is_generic` says that the `impl` block or the trait around the function has open parameters.
pub fn rewrite_body(signature: &Signature, body: &mut Block, is_generic: bool) {
    let mut rewriter = Rewriter { locals: Locals::new(Sharing::of(signature, body, is_generic)) };
    for input in &signature.inputs {
        match input {
            FnArg::Typed(typed) => {
                rewriter.locals.declare_pattern(&Pat::Type(typed.clone()), false);
            }
            FnArg::Receiver(receiver) => {
                let binding = match receiver.kind {
                    ReceiverKind::Reference(_, _, Some(_)) => Binding::Exclusive,
                    _ if receiver.mutability.is_some() => Binding::Mutable,
                    _ => Binding::Immutable,
                };
                rewriter.locals.declare(receiver.self_token.into(), binding);
            }
        }
    }
    let start = rewriter.locals.checkpoint();
    rewriter.visit_block_mut(body);
    body.stmts.splice(..0, rewriter.locals.captures(start).entry_check().map(verbatim));
    let import = parse_quote! {
        #[allow(unused_imports)]
        use ::tlx::__private::methods::*;
    };
    body.stmts.insert(0, import);
}

/// The statement that records a call, until the end of its block.
pub fn enter_frame() -> Stmt {
    let frame = Ident::new("_frame", Span::mixed_site());
    parse_quote!(let #frame = ::tlx::__private::enter();)
}

struct Rewriter {
    locals: Locals,
}

impl VisitMut for Rewriter {
    fn visit_block_mut(&mut self, block: &mut Block) {
        let start = self.locals.checkpoint();
        for mut statement in std::mem::take(&mut block.stmts) {
            if let Stmt::Item(item) = &statement {
                if let Item::Macro(ItemMacro { ident: Some(name), mac, .. }) = item {
                    self.locals.define_macro(name.clone(), mac.tokens.clone());
                }
                block.stmts.push(statement);
                continue;
            }
            let mark = quote_spanned!(statement.span()=> ::tlx::__private::mark(););
            let names = match &statement {
                Stmt::Local(Local { pat, init: Some(init), .. }) => {
                    names::of_pattern(pat, &init.expr)
                }
                _ => None,
            };
            self.visit_stmt_mut(&mut statement);
            let guard = control::temporary("names");
            block.stmts.push(verbatim(mark));
            block.stmts.extend(names.as_ref().map(|names| verbatim(quote!(let #guard = #names;))));
            block.stmts.push(statement);
            block.stmts.extend(
                names.map(|_| {
                    verbatim(quote!(#[allow(unreachable_code)] ::core::mem::drop(#guard);))
                }),
            );
        }
        self.locals.leave_block(start);
    }

    fn visit_local_mut(&mut self, Local { pat, init, .. }: &mut Local) {
        let Some(LocalInit { expr, diverge, .. }) = init else {
            return self.locals.declare_pattern(pat, false);
        };
        if names::maps_array(pat, expr)
            && let Expr::MethodCall(call) = &mut **expr
            && let Some(Expr::Closure(closure)) = call.args.first_mut()
        {
            // As a block, its calls are counted.
            block_of(closure);
        }
        let (first, closure) = (self.locals.depth(), self.locals.closure_in(expr));
        let exclusive = self.scrutinee(expr, [&*pat]);
        match diverge {
            Some((_, otherwise)) => {
                self.visit_expr_mut(otherwise);
                self.locals.declare_refutable(pat, exclusive);
            }
            None => self.locals.declare_pattern(pat, exclusive),
        }
        self.locals.set_closure(first, closure);
    }

    fn visit_expr_let_mut(&mut self, ExprLet { pat, expr, .. }: &mut ExprLet) {
        let exclusive = self.scrutinee(expr, [&**pat]);
        self.locals.declare_refutable(pat, exclusive);
    }

    fn visit_expr_match_mut(&mut self, ExprMatch { expr, arms, .. }: &mut ExprMatch) {
        let exclusive = self.scrutinee(expr, arms.iter().map(|arm| &arm.pat));
        for arm in arms {
            let depth = self.locals.depth();
            self.locals.declare_refutable(&arm.pat, exclusive);
            if let Pat::Guard(guarded) = &mut arm.pat {
                self.plain_condition(&mut guarded.guard);
            }
            self.visit_expr_mut(&mut arm.body);
            self.locals.leave(depth);
        }
    }

    fn visit_expr_closure_mut(&mut self, closure: &mut ExprClosure) {
        let (start, is_block) = (self.locals.checkpoint(), matches!(*closure.body, Expr::Block(_)));
        self.closure(closure);
        if let Some(check) = self.locals.captures(start).entry_check() {
            block_of(closure).stmts.insert(0, verbatim(check));
        }
        if is_block {
            block_of(closure).stmts.insert(0, enter_frame());
        }
    }

    fn visit_macro_mut(&mut self, invocation: &mut syn::Macro) {
        self.locals.record_macro(invocation);
    }

    fn visit_stmt_macro_mut(&mut self, statement: &mut syn::StmtMacro) {
        self.locals.record_macro(&statement.mac);
        self.locals.declare_arguments(&statement.mac);
    }

    // These hold only constant expressions, which cannot call the staging functions.
    fn visit_type_mut(&mut self, _: &mut syn::Type) {}
    fn visit_generic_argument_mut(&mut self, _: &mut syn::GenericArgument) {}
    fn visit_expr_const_mut(&mut self, _: &mut syn::ExprConst) {}
    fn visit_attribute_mut(&mut self, _: &mut syn::Attribute) {}
    fn visit_expr_repeat_mut(&mut self, repeat: &mut syn::ExprRepeat) {
        self.visit_expr_mut(&mut repeat.expr);
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        if Place::of(expr).is_some() {
            return self.access(expr, Access::Read);
        }
        let staged = match expr {
            Expr::If(branch) => self.branch(branch),
            Expr::ForLoop(for_loop) => self.for_loop(for_loop),
            Expr::While(while_loop) => self.while_loop(while_loop),
            Expr::Binary(binary) => self.binary(binary),
            Expr::Range(range) => self.range(range),
            _ => return self.unstaged(expr),
        };
        if let Some(tokens) = staged {
            *expr = Expr::Verbatim(tokens);
        }
    }
}

/// Each of these rewrites the parts of a construct, and returns its expansion if it has one.
impl Rewriter {
    fn branch(&mut self, branch: &mut ExprIf) -> Option<TokenStream> {
        let (depth, is_plain) = (self.locals.depth(), has_let(&branch.cond));
        if is_plain {
            self.plain_condition(&mut branch.cond);
        } else {
            self.visit_expr_mut(&mut branch.cond);
        }
        let start = self.locals.checkpoint();
        self.visit_block_mut(&mut branch.then_branch);
        self.locals.leave(depth);
        branch.else_branch.iter_mut().for_each(|(_, otherwise)| self.visit_expr_mut(otherwise));
        (!is_plain).then(|| control::branch(branch, &self.locals.captures(start)))
    }

    fn for_loop(&mut self, for_loop: &mut ExprForLoop) -> Option<TokenStream> {
        let (is_plain, exclusive) = match &*for_loop.expr {
            Expr::Reference(source) => (true, source.mutability.is_some()),
            Expr::MethodCall(call) => {
                (ITERATOR_METHODS.iter().any(|name| call.method == name), call.method == "iter_mut")
            }
            source => (matches!(source, Expr::Array(_)), false),
        };
        self.visit_expr_mut(&mut for_loop.expr);
        let (depth, start) = (self.locals.depth(), self.locals.checkpoint());
        self.locals.declare_pattern(&for_loop.pat, exclusive);
        self.visit_block_mut(&mut for_loop.body);
        self.locals.leave(depth);
        (!is_plain).then(|| control::for_loop(for_loop, &self.locals.captures(start)))
    }

    fn while_loop(&mut self, while_loop: &mut ExprWhile) -> Option<TokenStream> {
        let (depth, start) = (self.locals.depth(), self.locals.checkpoint());
        let is_plain = has_let(&while_loop.cond);
        if is_plain {
            self.plain_condition(&mut while_loop.cond);
        } else {
            self.visit_expr_mut(&mut while_loop.cond);
        }
        self.visit_block_mut(&mut while_loop.body);
        self.locals.leave(depth);
        (!is_plain).then(|| control::while_loop(while_loop, &self.locals.captures(start)))
    }

    fn binary(&mut self, binary: &mut ExprBinary) -> Option<TokenStream> {
        let access = if assigns(binary.op) { Access::Written } else { Access::Read };
        self.access(&mut binary.left, access);
        let start = self.locals.checkpoint();
        self.visit_expr_mut(&mut binary.right);
        match binary.op {
            BinOp::And(_) | BinOp::Or(_) => {
                Some(control::short_circuit(binary, &self.locals.captures(start)))
            }
            _ => control::comparison(binary),
        }
    }

    fn range(&mut self, range: &mut ExprRange) -> Option<TokenStream> {
        visit_mut::visit_expr_range_mut(self, range);
        match (range.start.as_deref()?, range.limits, range.end.as_deref()?) {
            (Expr::Lit(_), _, Expr::Lit(_)) => None,
            (start, limits, end) => Some(control::range(start, limits, end)),
        }
    }
}

impl Rewriter {
    /// Visits an expression that stays as it is, noting how it uses its operands.
    fn unstaged(&mut self, expr: &mut Expr) {
        let starts_tasks = is_call_of(expr, "async_tasks");
        match expr {
            Expr::Assign(assign) => {
                self.assignee(&mut assign.left);
                self.visit_expr_mut(&mut assign.right);
            }
            Expr::Reference(borrow) if borrow.mutability.is_some() => {
                self.access(&mut borrow.expr, Access::Written);
            }
            Expr::Reference(borrow) => self.access(&mut borrow.expr, Access::Shared),
            Expr::RawAddr(address) => match address.mutability {
                syn::PointerMutability::Mut(_) => self.access(&mut address.expr, Access::Written),
                _ => self.access(&mut address.expr, Access::Shared),
            },
            Expr::Struct(_) | Expr::Tuple(_) | Expr::Array(_) => self.part(expr, ""),
            Expr::MethodCall(call) if is_call_of(&call.receiver, "async_task") => {
                self.visit_expr_mut(&mut call.receiver);
                let depth = self.locals.depth();
                let outer = std::mem::replace(&mut self.locals.frozen, depth);
                call.args.iter_mut().for_each(|argument| self.task_argument(argument));
                self.locals.frozen = outer;
            }
            Expr::MethodCall(call) => {
                self.access(&mut call.receiver, Access::Lent);
                call.args.iter_mut().for_each(|argument| self.visit_expr_mut(argument));
                if self.locals.is_item(&call.receiver) {
                    let (item, span) = (&call.receiver, call.receiver.span());
                    let name = item.to_token_stream().to_string().replace(' ', "");
                    let probe = quote!(::tlx::__private::Generic(&#item));
                    let probe = quote_spanned!(span=> #probe.capture(#name));
                    *expr = after(quote!(::tlx::__private::refuse_cells([#probe])), expr);
                }
            }
            Expr::Call(call) if starts_tasks => {
                call.args.iter_mut().for_each(|argument| self.task_argument(argument));
            }
            Expr::Call(call) => {
                self.access(&mut call.func, Access::Called);
                call.args.iter_mut().for_each(|argument| self.visit_expr_mut(argument));
            }
            _ => visit_mut::visit_expr_mut(self, expr),
        }
    }

    /// Visits a literal struct, tuple or array, or the part of one at `path`, which names it.
    fn part(&mut self, expr: &mut Expr, path: &str) {
        if let Some(parts) = names::parts_of_literal(expr) {
            return parts.into_iter().for_each(|(key, it)| self.part(it, &names::join(path, &key)));
        }
        let is_named = !path.is_empty() && names::may_call(expr);
        self.visit_expr_mut(expr);
        if is_named {
            *expr = after(names::whole(path), expr);
        }
    }

    /// The closure of a task is no call that an error should list.
    fn task_argument(&mut self, argument: &mut Expr) {
        match argument {
            Expr::Closure(closure) => self.closure(closure),
            _ => self.visit_expr_mut(argument),
        }
    }

    fn closure(&mut self, closure: &mut ExprClosure) {
        let depth = self.locals.depth();
        closure.inputs.iter().for_each(|input| self.locals.declare_pattern(input, false));
        self.visit_expr_mut(&mut closure.body);
        self.locals.leave(depth);
    }

    fn access(&mut self, expr: &mut Expr, access: Access) {
        match Place::of(expr) {
            Some(place) => {
                self.locals.record(place, access);
                self.indices(expr);
            }
            None => self.visit_expr_mut(expr),
        }
    }

    /// Visits the index expressions of a place.
    fn indices(&mut self, place: &mut Expr) {
        match place {
            Expr::Index(index) => {
                self.indices(&mut index.expr);
                self.visit_expr_mut(&mut index.index);
            }
            Expr::Field(field) => self.indices(&mut field.base),
            Expr::Paren(inner) => self.indices(&mut inner.expr),
            Expr::Group(inner) => self.indices(&mut inner.expr),
            Expr::Unary(deref) => self.indices(&mut deref.expr),
            _ => {}
        }
    }

    fn assignee(&mut self, target: &mut Expr) {
        match target {
            Expr::Tuple(tuple) => tuple.elems.iter_mut().for_each(|part| self.assignee(part)),
            Expr::Array(array) => array.elems.iter_mut().for_each(|part| self.assignee(part)),
            Expr::Call(tuple) => tuple.args.iter_mut().for_each(|part| self.assignee(part)),
            Expr::Struct(all) => all.fields.iter_mut().for_each(|f| self.assignee(&mut f.expr)),
            _ => self.access(target, Access::Written),
        }
    }

    /// Visits what `patterns` match, and says whether it is certainly a `&mut`.
    fn scrutinee<'a>(
        &mut self,
        expr: &mut Expr,
        patterns: impl IntoIterator<Item = &'a Pat>,
    ) -> bool {
        let exclusive = self.locals.is_exclusive(expr);
        let mut all = patterns.into_iter().flat_map(bindings);
        let borrowed = all.any(|binding| binding.by_ref.is_some() && binding.mutability.is_some());
        self.access(expr, if borrowed { Access::Written } else { Access::Read });
        exclusive
    }

    /// Visits a guard or a chain of `let`s, whose `&&` must stay Rust's own.
    fn plain_condition(&mut self, condition: &mut Expr) {
        match condition {
            Expr::Binary(ExprBinary { left, op: BinOp::And(_) | BinOp::Or(_), right, .. }) => {
                self.plain_condition(left);
                self.plain_condition(right);
            }
            _ => self.visit_expr_mut(condition),
        }
    }
}

fn verbatim(statement: TokenStream) -> Stmt {
    Stmt::Expr(Expr::Verbatim(statement), None)
}

/// Evaluates `first`, and keeps its result until `value` is known. Unlike a block, a call leaves
/// the temporaries of `value` alive.
fn after(first: TokenStream, value: &Expr) -> Expr {
    let value = control::bare(value);
    Expr::Verbatim(quote!(::tlx::__private::after(#first, #value)))
}

/// The body of a closure, which is made a block if it is none.
fn block_of(closure: &mut ExprClosure) -> &mut Block {
    if !matches!(*closure.body, Expr::Block(_)) {
        let mut wrapper: syn::ExprBlock = parse_quote!({});
        wrapper.block.stmts.push(Stmt::Expr(control::bare(&closure.body).clone(), None));
        *closure.body = Expr::Block(wrapper);
    }
    let Expr::Block(body) = &mut *closure.body else { unreachable!("it was made one") };
    &mut body.block
}

fn has_let(condition: &Expr) -> bool {
    match condition {
        Expr::Binary(chain) => has_let(&chain.left) || has_let(&chain.right),
        _ => matches!(condition, Expr::Let(_)),
    }
}

/// Whether `expr` is a call of `function`, or a chain of methods that starts with one.
pub fn is_call_of(expr: &Expr, function: &str) -> bool {
    match expr {
        Expr::MethodCall(call) => is_call_of(&call.receiver, function),
        Expr::Call(call) => match &*call.func {
            Expr::Path(to) => to.path.segments.last().is_some_and(|last| last.ident == function),
            _ => false,
        },
        _ => false,
    }
}

fn assigns(op: BinOp) -> bool {
    use BinOp::*;
    matches!(op, AddAssign(_) | SubAssign(_) | MulAssign(_) | DivAssign(_) | RemAssign(_))
        || matches!(op, BitAndAssign(_) | BitOrAssign(_) | BitXorAssign(_))
        || matches!(op, ShlAssign(_) | ShrAssign(_))
}
