// Replays a trace on some of a card's cores.
//
// A thread issues in order. An instruction first waits for what its scoreboard marks name, and for
// flags and accumulators, which the hardware tracks itself. It then queues for its pipe, which the
// threads of an engine share. A core takes the next work-group as soon as one of its own has ended.

#include <cmath>
#include <deque>
#include <queue>
#include <utility>

#include "memory_model.hpp"

namespace simulator {
namespace {

// An engine's pipes. The first three are those of Marks::pipe.
constexpr int kXmx = 3, kSend = 4, kControl = 5, kPipes = 6;
const char* const kPipeNames[] = {"float ALU", "integer ALU", "math unit", "XMX", "send issue"};

enum Cause {
  kIssue,
  kAluResult,
  kXmxResult,
  kLocalMemory,
  kGlobalMemory,
  kBarrier,
  kBusyPipe,
  kCauses
};
const char* const kCauseNames[] = {"issue",         "ALU results", "XMX results", "local memory",
                                   "global memory", "barriers",    "busy pipes"};

// What does not change from one execution of an instruction to the next.
struct Cost {
  int pipe = kControl;
  bool in_order = false;  // distance marks count it
  double cycles = 1, latency = 1;
  u32 awaited_pipes = 0;
  // Sets of hardware-tracked registers: eight flags, and then the accumulators.
  u32 reads = 0, writes = 0;
};

u32 tracked(const Operand& operand) {
  if (operand.file == File::flag) return 1u << (2 * operand.number + operand.element);
  return operand.file == File::accumulator ? 0x100u << operand.number : 0;
}

Cost cost_of(const Instruction& in, const Program& program, const Rates& rates) {
  constexpr u32 kFirstAccumulator = 0x100;
  Cost cost;
  int widest = std::max(size_of(in.destination.type), 2);
  for (const Operand& source : in.sources) {
    cost.reads |= tracked(source);
    if (source.file != File::immediate) widest = std::max(widest, size_of(source.type));
  }
  if (in.predicate >= 0) cost.reads |= 1u << in.predicate;
  if (in.opcode == Opcode::mach || in.opcode == Opcode::macl) cost.reads |= kFirstAccumulator;
  cost.writes = tracked(in.destination) | (in.writes_accumulator ? kFirstAccumulator : 0);
  if (in.condition != Condition::none && in.opcode != Opcode::sel && in.opcode != Opcode::csel) {
    cost.writes |= 1u << in.condition_flag;
  }

  const double passes = std::ceil(double(in.lanes * widest) / program.register_bytes);
  if (is_math(in.opcode)) {
    cost.pipe = kMath;
    cost.in_order = in.marks.token < 0;
    cost.cycles = rates.math_cycles * passes;
    cost.latency = rates.math_latency;
  } else if (in.opcode < Opcode::dpas) {
    cost.pipe = is_float(in.destination.type) ? kFloat : kInteger;
    cost.in_order = true;
    cost.cycles = passes;
    cost.latency =
        passes - 1 +
        (in.destination.file == File::accumulator ? rates.accumulator_latency : rates.alu_latency);
  } else if (in.opcode == Opcode::dpas) {
    cost.pipe = kXmx;
    cost.cycles = std::max(rates.dpas_row_cycles * in.function, rates.dpas_least_cycles);
    cost.latency = cost.cycles + rates.dpas_latency;
  } else if (in.opcode == Opcode::send) {
    cost.pipe = kSend;
  } else if (in.jump >= 0) {
    cost.pipe = kInteger;
    cost.in_order = true;
  }

  if (in.marks.distance) {
    // A mark that names no pipe means that of the instruction's sources.
    const bool computes = in.opcode <= Opcode::dpas;
    const int own = !computes ? kAll : is_float(in.sources[0].type) ? kFloat : kInteger;
    const int pipe = in.marks.pipe == kOwn ? own : in.marks.pipe;
    cost.awaited_pipes = pipe == kAll ? 7 : 1 << pipe;
  }
  return cost;
}

struct Token {
  double sources_read = 0, completes = 0;
  Cause cause = kIssue;
};

struct Group;

struct Player {
  Cursor at;
  Group* group;
  int engine;
  double issued;                     // its last instruction
  int barriers = 0;                  // that it has passed
  double awaits_partner_since = -1;  // at a dpasw
  std::array<Token, 32> tokens{};
  std::array<double, 24> tracked{};  // when each flag and accumulator is ready
  // When the last instructions of each in-order pipe complete, as a ring.
  std::array<std::array<double, 8>, 3> completes{};
  std::array<u32, 3> counted{};
};

struct Group {
  int core;
  u64 copy;  // 0 for a group of the trace itself. A copy touches other lines than its original.
  std::vector<Player> players;
  size_t running = 0, signals = 0;
  int barriers = 0;     // that all its threads have signalled
  double released = 0;  // the last of those
  std::vector<Player*> blocked;
};

struct Engine {
  std::array<Unit, kPipes> pipes;
  int threads = 0;
};

class Replay {
 public:
  Replay(const Program& program, const Trace& trace, const Rates& rates, const Slice& slice)
      : program_(program),
        trace_(trace),
        rates_(rates),
        slice_(slice),
        memory_(trace, rates, slice),
        unfinished_(trace.groups.size()),
        engines_(slice.cores * slice.engines_per_core),
        l1_ports_(slice.cores),
        dispatchers_(slice.cores),
        cycles_before_(program.instructions.size()) {
    for (const Instruction& in : program.instructions)
      costs_.push_back(cost_of(in, program, rates));
  }

  Timing run() {
    for (int slot = 0; slot < slice_.resident_groups * slice_.cores; ++slot)
      dispatch(slot % slice_.cores, 0);
    double end = 0;
    for (; unfinished_; ++issued_) {
      const auto [now, player] = ready_.top();
      ready_.pop();
      issue(*player, end = now);
    }
    end = std::max(end, memory_.dram.free_at);
    for (const Unit& link : memory_.links) end = std::max(end, link.free_at);
    return summary(end);
  }

 private:
  void dispatch(int core, double now) {
    const size_t index = groups_.size(), traced = trace_.groups.size();
    if (index >= traced && !slice_.steady) return;
    Group& group = groups_.emplace_back();
    const auto& threads = trace_.groups[index % traced];
    group.copy = index / traced;
    group.core = core;
    group.running = threads.size();
    group.players.reserve(threads.size());
    const auto own = engines_.begin() + core * slice_.engines_per_core;
    for (const ThreadTrace& thread : threads) {
      const auto engine =
          std::min_element(own, own + slice_.engines_per_core,
                           [](Engine& a, Engine& b) { return a.threads < b.threads; });
      ++engine->threads;
      const double start = dispatchers_[core].take(now, rates_.dispatch_cycles);
      group.players.push_back(
          {Cursor(program_, thread), &group, int(engine - engines_.begin()), start});
      schedule(group.players.back(), start);
    }
  }

  // Queues the thread for when its next instruction has all that it waits for.
  void schedule(Player& player, double earliest) {
    const Instruction& in = player.at.instruction();
    const Cost& cost = costs_[player.at.index()];
    double time = earliest;
    Cause cause = kIssue;
    const auto await = [&](double until, Cause why) {
      if (until > time) time = until, cause = why;
    };
    if (in.opcode == Opcode::sync_bar) {
      if (player.group->barriers == player.barriers)
        return player.group->blocked.push_back(&player);
      ++player.barriers;
      await(player.group->released, kBarrier);
    }
    for_each_bit(cost.awaited_pipes, [&](int pipe) {
      await(player.completes[pipe][(player.counted[pipe] - in.marks.distance) % 8], kAluResult);
    });
    for_each_bit(cost.reads, [&](int i) { await(player.tracked[i], kAluResult); });
    for_each_bit(awaited_results(in.marks),
                 [&](int i) { await(player.tokens[i].completes, player.tokens[i].cause); });
    for_each_bit(in.marks.await_sources,
                 [&](int i) { await(player.tokens[i].sources_read, player.tokens[i].cause); });
    waits_[cause] += time - earliest;
    waits_[kIssue] += earliest - player.issued;
    if (in.wide) {  // it reads the registers of both threads of a pair, so both must be ready
      std::vector<Player>& players = player.group->players;
      Player& partner = players[(&player - players.data()) ^ 1];
      const double since = std::exchange(partner.awaits_partner_since, -1);
      if (since < 0) return void(player.awaits_partner_since = time);
      waits_[kBarrier] += std::abs(time - since);
      time = std::max(time, since);
      ready_.push({time, &partner});
    }
    ready_.push({time, &player});
  }

  void issue(Player& player, double now) {
    const u32 index = player.at.index();
    const Instruction& in = player.at.instruction();
    const Cost& cost = costs_[index];
    const double start = engines_[player.engine].pipes[cost.pipe].take(now, cost.cycles);
    waits_[kBusyPipe] += start - now;
    cycles_before_[index] += start - std::exchange(player.issued, start);

    Token token{start + cost.cycles, start + cost.latency,
                cost.pipe == kXmx ? kXmxResult : kAluResult};
    if (in.opcode == Opcode::send) token = send(player, start);
    if (in.marks.token >= 0) player.tokens[in.marks.token] = token;
    if (cost.in_order) {
      auto& ring = player.completes[cost.pipe];
      const u32 count = player.counted[cost.pipe]++;
      ring[count % 8] = std::max(token.completes, ring[(count - 1) % 8]);
    }
    for_each_bit(cost.writes, [&](int i) {
      player.tracked[i] = i < 8 ? start + rates_.flag_latency : token.completes;
    });

    player.at.advance();
    if (player.at.done()) return retire(player, start);
    schedule(player, start + (player.at.index() == index + 1 ? 1 : rates_.branch_latency));
  }

  Token send(Player& player, double now) {
    const Message& message = player.at.instruction().message;
    Group& group = *player.group;
    if (message.space == Space::none) {
      if (message.access == Access::barrier) signal(group, now);
      const double latency =
          message.access == Access::fence ? rates_.local_latency : rates_.send_read_cycles;
      return {now + rates_.send_read_cycles, now + latency, kBarrier};
    }
    // The port of L1 and local memory serves whole lines on one side and registers on the other.
    const int lines = player.at.line_count();
    const double bytes =
        std::max(lines * kLineBytes, message.data_registers * program_.register_bytes);
    // Atomics are taken to serve one lane a cycle, as they would if all lanes named one address.
    const bool atomic = is_atomic(message.access);
    const double cycles =
        std::max<double>(bytes / rates_.l1_bytes, atomic ? player.at.instruction().lanes : 1);
    const double start = l1_ports_[group.core].take(now, cycles);
    const bool loads = is_load(message.access), global = message.space == Space::global;
    Token token{start + rates_.send_read_cycles + (loads ? 1 : 1 + message.data_registers), 0,
                global ? kGlobalMemory : kLocalMemory};
    token.completes = token.sources_read;
    double arrives =
        start + cycles + (message.space == Space::local ? rates_.local_latency : rates_.l1_latency);
    for (int i = 0; global && i < lines; ++i) {
      const u64 line = player.at.lines()[i] ^ (group.copy & 0xff) << (kLineBits - 8);
      if (loads && message.skips_l1 && !message.data_registers) memory_.prefetch(line, now);
      else if (loads) arrives = std::max(arrives, memory_.load(group.core, line, now));
      else memory_.store(group.core, line, now);
    }
    const bool returns = atomic && player.at.instruction().destination.file != File::null;
    if ((loads && message.data_registers) || returns) token.completes = arrives;
    return token;
  }

  void signal(Group& group, double now) {
    if (++group.signals < group.players.size()) return;
    group.signals = 0;
    ++group.barriers;
    group.released = now + rates_.barrier_latency;
    for (Player* player : std::exchange(group.blocked, {})) schedule(*player, player->issued + 1);
  }

  void retire(Player& player, double now) {
    --engines_[player.engine].threads;
    Group& group = *player.group;
    if (--group.running) return;
    unfinished_ -= group.copy == 0;
    std::vector<Player>().swap(group.players);
    dispatch(group.core, now);
  }

  Timing summary(double cycles) {
    Timing timing{cycles, issued_, {}, {}, cycles_before_};
    for (const Engine& engine : engines_) {
      for (int pipe = 0; pipe < kControl; ++pipe)
        timing.busy[kPipeNames[pipe]] += engine.pipes[pipe].busy / engines_.size() / cycles;
    }
    for (int core = 0; core < slice_.cores; ++core) {
      timing.busy["L1 port"] += l1_ports_[core].busy / slice_.cores / cycles;
      timing.busy["L2 link"] += memory_.links[core].busy / slice_.cores / cycles;
    }
    timing.busy["DRAM"] = memory_.dram.busy / cycles;
    double all = 0;
    for (const double wait : waits_) all += wait;
    for (int cause = 0; cause < kCauses; ++cause)
      timing.waits[kCauseNames[cause]] = waits_[cause] / all;
    return timing;
  }

  using Event = std::pair<double, Player*>;
  struct Later {
    bool operator()(const Event& a, const Event& b) const { return a.first > b.first; }
  };

  const Program& program_;
  const Trace& trace_;
  const Rates& rates_;
  const Slice& slice_;
  std::vector<Cost> costs_;
  GlobalMemory memory_;
  std::deque<Group> groups_;  // those that have been dispatched
  size_t unfinished_;
  u64 issued_ = 0;
  std::vector<Engine> engines_;
  std::vector<Unit> l1_ports_, dispatchers_;
  std::priority_queue<Event, std::vector<Event>, Later> ready_;
  std::array<double, kCauses> waits_{};
  std::vector<double> cycles_before_;
};

}  // namespace

Timing replay(const Program& program, const Trace& trace, const Rates& rates, const Slice& slice) {
  return Replay(program, trace, rates, slice).run();
}

}  // namespace simulator
