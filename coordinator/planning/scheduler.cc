#include "coordinator/planning/scheduler.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "core/text/plural.h"

namespace mlctl {
namespace {

class Allocation {
 public:
  Allocation(std::span<const Demand> demands, int slots, int64_t memory)
      : demands_(demands),
        grants_(demands.size()),
        slots_(slots),
        memory_(memory),
        free_slots_(slots),
        free_memory_(memory) {}

  std::vector<Grant> Run() && {
    std::vector<size_t> order(demands_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) {
      return std::tuple(-int64_t{demands_[i].priority}, !demands_[i].running, demands_[i].order);
    });
    for (const size_t i : order) Admit(i);
    Grow(/*spares=*/0);
    if (free_slots_ > 0) {
      for (const size_t i : admitted_) ExplainIdleSlots(i);
    }
    Grow(/*spares=*/1);
    return std::move(grants_);
  }

 private:
  void Admit(size_t i) {
    const Demand& demand = demands_[i];
    std::string& reason = grants_[i].reason;
    const int64_t memory = demand.MemoryWith(demand.min_slots);
    if (slots_ == 0) {
      reason = "no worker has joined";
    } else if (demand.min_slots > slots_) {
      reason = absl::StrCat("slots.min is ", demand.min_slots, ", and the cluster has ", Count(slots_, "slot"));
    } else if (memory > memory_) {
      reason = "its state does not fit the coordinator's --memory";
    } else if (first_waiting_ != nullptr && !demand.running) {
      reason = absl::StrCat("job ", first_waiting_->job, " is ahead in the queue");
    } else if (demand.min_slots > free_slots_ || memory > free_memory_) {
      reason = demand.min_slots > free_slots_
                   ? absl::StrCat("it needs ", Count(demand.min_slots, "slot"), ", and jobs ahead of it hold ",
                                  slots_ - free_slots_, " of ", slots_)
                   : "too little of the coordinator's memory is free";
      if (first_waiting_ == nullptr) first_waiting_ = &demand;
    } else {
      grants_[i].slots = demand.min_slots;
      free_slots_ -= demand.min_slots;
      free_memory_ -= memory;
      admitted_.push_back(i);
    }
  }

  void Grow(int spares) {
    while (free_slots_ > 0) {
      std::optional<size_t> neediest;
      for (const size_t i : admitted_) {
        const Demand& demand = demands_[i];
        if (grants_[i].slots >= std::min<int64_t>(demand.max_slots, demand.tasks + spares) ||
            demand.slot_memory > free_memory_)
          continue;
        if (!neediest ||
            (demand.priority == demands_[*neediest].priority && grants_[i].slots < grants_[*neediest].slots))
          neediest = i;
      }
      if (!neediest) return;
      ++grants_[*neediest].slots;
      free_memory_ -= demands_[*neediest].slot_memory;
      --free_slots_;
    }
  }

  void ExplainIdleSlots(size_t i) {
    const Demand& demand = demands_[i];
    std::string advice = "the coordinator's --memory has no room for more gradients";
    if (grants_[i].slots >= demand.max_slots) {
      advice = "raise slots.max to use more";
    } else if (grants_[i].slots >= demand.tasks) {
      advice = absl::StrCat("a round has ", Count(demand.tasks, "task"),
                            ", and a smaller micro_batch_size or the speculative strategy would make more");
    }
    grants_[i].reason = absl::StrCat("it leaves ", Count(free_slots_, "slot"), " idle: ", advice);
  }

  std::span<const Demand> demands_;
  std::vector<Grant> grants_;
  // By falling priority.
  std::vector<size_t> admitted_;
  const Demand* first_waiting_ = nullptr;
  int slots_;
  int64_t memory_;
  int free_slots_;
  int64_t free_memory_;
};

}  // namespace

std::vector<Grant> Allocate(std::span<const Demand> demands, int slots, int64_t memory) {
  return Allocation(demands, slots, memory).Run();
}

}  // namespace mlctl
