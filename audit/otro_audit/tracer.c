// A valgrind tool that digests every instruction address and data address of a program.
//
// It needs no marks in the code that it watches, so it sees the shipped binary. The program gives
// orders by calling access() on the names below. At the end of each stretch the tool writes a Head
// and then, for each instruction that touched memory, a digest of all the addresses it touched.
//
// The one exception is the load of a byte in otro_read_slots(table, ...). Its digest is of `table`
// alone, and what it read is written out in full, last, so that the slots can be tested.
#include "pub_tool_basics.h"
// The others need the first.
#include "libvex_guest_amd64.h"
#include "pub_tool_debuginfo.h"
#include "pub_tool_hashtable.h"
#include "pub_tool_libcassert.h"
#include "pub_tool_libcbase.h"
#include "pub_tool_libcfile.h"
#include "pub_tool_libcprint.h"
#include "pub_tool_mallocfree.h"
#include "pub_tool_options.h"
#include "pub_tool_tooliface.h"
#include "pub_tool_vkiscnums.h"
#include "pub_tool_xarray.h"

// Part of valgrind's core, which calls it in the same way when code is unmapped.
extern void VG_(discard_translations)(Addr start, ULong size, const HChar* caller);

enum { kPageBits = 12, kMostInstructions = 1 << 21 };

typedef struct {
  ULong executed, order, code_pages, instructions, slots;
} Head;

typedef struct {
  ULong table, keys_drawn, offset;
} Slot;

typedef struct {
  ULong address, touched;
  HChar function[48];
} Instruction;

typedef struct Known {
  struct Known* next;
  UWord address;
  Instruction* instruction;
} Known;

static Long output_fd = 1, ignored_bits;
static Bool instrumenting;
static Head head;
static ULong last_page;
static Instruction instructions[kMostInstructions];
static UInt instruction_count;
static VgHashTable* known;
static ULong table, keys_drawn;
static XArray* slots;

static Instruction* instruction_at(Addr address) {
  Known* found = VG_(HT_lookup)(known, address);
  if (found) return found->instruction;
  tl_assert(instruction_count < kMostInstructions);
  Instruction* fresh = &instructions[instruction_count++];
  const HChar* name;
  if (!VG_(get_fnname)(VG_(current_DiEpoch)(), address, &name)) {
    const Bool in_file = VG_(get_objname)(VG_(current_DiEpoch)(), address, &name);
    name = in_file ? VG_(basename)(name) : "?";
  }
  fresh->address = address;
  VG_(strncpy)(fresh->function, name, sizeof fresh->function);
  found = VG_(malloc)("known", sizeof *found);
  *found = (Known){NULL, address, fresh};
  VG_(HT_add_node)(known, found);
  return fresh;
}

// The digests are computed in line, since a call for each access is several times slower.

static IRExpr* emit(IRSB* block, IRExpr* value) {
  const IRTemp result = newIRTemp(block->tyenv, typeOfIRExpr(block->tyenv, value));
  addStmtToIRSB(block, IRStmt_WrTmp(result, value));
  return IRExpr_RdTmp(result);
}

static IRExpr* load(IRSB* block, ULong* cell) {
  return emit(block, IRExpr_Load(Iend_LE, Ity_I64, mkIRExpr_HWord((HWord)cell)));
}

static void store(IRSB* block, ULong* cell, IRExpr* value) {
  addStmtToIRSB(block, IRStmt_Store(Iend_LE, mkIRExpr_HWord((HWord)cell), value));
}

static IRExpr* shifted(IRSB* block, IRExpr* value, UChar bits) {
  return emit(block, IRExpr_Binop(Iop_Shr64, value, IRExpr_Const(IRConst_U8(bits))));
}

static IRExpr* absorbed(IRSB* block, IRExpr* digest, IRExpr* value) {
  IRExpr* mixed = emit(block, IRExpr_Binop(Iop_Add64, digest, value));
  mixed = emit(block, IRExpr_Binop(Iop_Mul64, mixed, mkIRExpr_HWord(0x9E3779B97F4A7C15ull)));
  return emit(block, IRExpr_Binop(Iop_Xor64, mixed, shifted(block, mixed, 29)));
}

static void absorb(IRSB* block, ULong* digest, IRExpr* value) {
  store(block, digest, absorbed(block, load(block, digest), value));
}

static void enter_page(IRSB* block, Addr address) {
  IRExpr* page = mkIRExpr_HWord(address >> kPageBits);
  IRExpr* stays = emit(block, IRExpr_Binop(Iop_CmpEQ64, load(block, &last_page), page));
  IRExpr* before = load(block, &head.code_pages);
  IRExpr* after = absorbed(block, before, page);
  store(block, &head.code_pages, emit(block, IRExpr_ITE(stays, before, after)));
  store(block, &last_page, page);
}

// Counts the instructions from `first` to the next branch. Their start stands for them all.
static void enter_run(IRSB* block, const IRSB* in, Int first) {
  HWord length = 0;
  for (Int i = first; i < in->stmts_used && in->stmts[i]->tag != Ist_Exit; ++i) {
    length += in->stmts[i]->tag == Ist_IMark;
  }
  absorb(block, &head.order, mkIRExpr_HWord(in->stmts[first]->Ist.IMark.addr));
  IRExpr* sum = IRExpr_Binop(Iop_Add64, load(block, &head.executed), mkIRExpr_HWord(length));
  store(block, &head.executed, emit(block, sum));
}

static IRExpr* address_of(const IRStmt* statement) {
  switch (statement->tag) {
    case Ist_WrTmp:
      return statement->Ist.WrTmp.data->tag == Iex_Load ? statement->Ist.WrTmp.data->Iex.Load.addr
                                                        : NULL;
    case Ist_Store:
      return statement->Ist.Store.addr;
    case Ist_LoadG:
      return statement->Ist.LoadG.details->addr;
    case Ist_StoreG:
      return statement->Ist.StoreG.details->addr;
    case Ist_CAS:
      return statement->Ist.CAS.details->addr;
    case Ist_Dirty:
      return statement->Ist.Dirty.details->mAddr;
    default:
      return NULL;
  }
}

static const HChar kSlotFunction[] = "otro_read_slots";

static Bool enters_slot_function(Addr address) {
  const HChar* name;
  return VG_(get_fnname_if_entry)(VG_(current_DiEpoch)(), address, &name) &&
         VG_STREQ(name, kSlotFunction);
}

static Bool loads_slot(const Instruction* instruction, const IRStmt* statement) {
  return statement->tag == Ist_WrTmp && statement->Ist.WrTmp.data->Iex.Load.ty == Ity_I8 &&
         VG_STREQ(instruction->function, kSlotFunction);
}

static void keep_slot(Addr address) {
  VG_(addToXA)(slots, &(Slot){table, keys_drawn, address - table});
}

static void record_access(IRSB* block, Instruction* instruction, const IRStmt* statement) {
  IRExpr* address = address_of(statement);
  if (loads_slot(instruction, statement)) {
    IRDirty* call = unsafeIRDirty_0_N(0, "keep_slot", keep_slot, mkIRExprVec_1(address));
    addStmtToIRSB(block, IRStmt_Dirty(call));
    absorb(block, &instruction->touched, load(block, &table));
  } else {
    absorb(block, &instruction->touched, shifted(block, address, ignored_bits));
  }
}

static IRSB* instrument(VgCallbackClosure* closure, IRSB* in, const VexGuestLayout* layout,
                        const VexGuestExtents* extents, const VexArchInfo* architecture,
                        IRType guest_word, IRType host_word) {
  if (!instrumenting) return in;
  IRSB* out = deepCopyIRSBExceptStmts(in);
  Addr current = 0;
  Bool after_branch = True;
  for (Int i = 0; i < in->stmts_used; ++i) {
    IRStmt* statement = in->stmts[i];
    if (current && address_of(statement)) record_access(out, instruction_at(current), statement);
    addStmtToIRSB(out, statement);
    after_branch |= statement->tag == Ist_Exit;
    if (statement->tag != Ist_IMark) continue;
    const Addr next = statement->Ist.IMark.addr;
    if (!current && enters_slot_function(next)) {  // A call always leads to a new block.
      store(out, &table, emit(out, IRExpr_Get(offsetof(VexGuestAMD64State, guest_RDI), Ity_I64)));
    }
    if (after_branch) enter_run(out, in, i);
    if ((next ^ current) >> kPageBits) enter_page(out, next);
    current = next, after_branch = False;
  }
  return out;
}

static void write_all(const void* data, SizeT size) {
  for (Int done; size; data = (const UChar*)data + done, size -= done) {
    done = VG_(write)(output_fd, data, size);
    if (done <= 0) VG_(exit)(1);
  }
}

static void begin_stretch(void) {
  head = (Head){0};
  last_page = keys_drawn = 0;
  VG_(dropTailXA)(slots, VG_(sizeXA)(slots));
  for (UInt i = 0; i < instruction_count; ++i) {
    if (instructions[i].touched) instructions[i].touched = 0;  // A store would copy a forked page.
  }
}

static void end_stretch(void) {
  Instruction* used = VG_(malloc)("used", (1 + instruction_count) * sizeof *used);
  for (UInt i = 0; i < instruction_count; ++i) {
    if (instructions[i].touched) used[head.instructions++] = instructions[i];
  }
  head.slots = VG_(sizeXA)(slots);
  write_all(&head, sizeof head);
  write_all(used, head.instructions * sizeof *used);
  if (head.slots) write_all(VG_(indexXA)(slots, 0), head.slots * sizeof(Slot));
  VG_(free)(used);
}

static void before_system_call(ThreadId thread, UInt number, UWord* arguments, UInt count) {
  keys_drawn += number == __NR_getrandom;
  if (number != __NR_access || !arguments[0]) return;
  const HChar* name = (const HChar*)arguments[0];
  if (VG_STREQ(name, "otro-tracer:begin")) begin_stretch();
  if (VG_STREQ(name, "otro-tracer:end")) end_stretch();
  if (VG_STREQ(name, "otro-tracer:instrument")) {  // Start-up runs faster without.
    instrumenting = True;
    VG_(discard_translations)(0x1000, ~0xFFFull - 0x1000, "tracer");
  }
}

static void after_system_call(ThreadId thread, UInt number, UWord* arguments, UInt count,
                              SysRes result) {}

static Bool take_option(const HChar* option) {
  return VG_INT_CLO(option, "--output-fd", output_fd) ||
         VG_INT_CLO(option, "--ignored-bits", ignored_bits);
}

static void print_nothing(void) {}

static void start(void) {
  known = VG_(HT_construct)("known");
  slots = VG_(newXA)(VG_(malloc), "slots", VG_(free), sizeof(Slot));
  // Chasing would merge short branches into straight code, and hide them.
  VG_(clo_vex_control).guest_chase = False;
}

static void finish(Int status) {}

static void describe(void) {
  VG_(details_name)("tracer");
  VG_(details_description)("digests of instruction and address traces");
  VG_(details_copyright_author)("");
  VG_(details_bug_reports_to)("OTRO's maintainers");
  VG_(details_avg_translation_sizeB)(500);
  VG_(basic_tool_funcs)(start, instrument, finish);
  VG_(needs_command_line_options)(take_option, print_nothing, print_nothing);
  VG_(needs_syscall_wrapper)(before_system_call, after_system_call);
}

VG_DETERMINE_INTERFACE_VERSION(describe)
