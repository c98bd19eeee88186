// firmstep for ExecuTorch's C++ runtime: named tensors in, executorch::runtime::Error out.
//
// Like the core it allocates nothing and throws nothing, and a call that fails changes nothing.
#ifndef FIRMSTEP_EXECUTORCH_HPP
#define FIRMSTEP_EXECUTORCH_HPP

#include "firmstep.h"

#include <executorch/runtime/core/exec_aten/exec_aten.h>
#include <executorch/runtime/core/result.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <new>
#include <string_view>

namespace firmstep {

// What TrainingModule's named_parameters() and named_gradients() return.
using NamedTensors = std::map<std::string_view, executorch::aten::Tensor>;

struct Group {
    const NamedTensors &parameters;
    fstep_hyper hyper;
};

class Optimizer {
  public:
    using Error = executorch::runtime::Error;
    using Groups = executorch::runtime::ArrayRef<Group>;

    explicit Optimizer(const fstep_config &config) : config_(config) {}
    explicit Optimizer(const fstep_algorithm *algorithm) { config_.algorithm = algorithm; }
    Optimizer(const Optimizer &) = delete;
    Optimizer &operator=(const Optimizer &) = delete;

    // The arena size for `init`, at any alignment.
    executorch::runtime::Result<size_t> plan(Groups groups) {
        fstep_layout empty{}, part{};
        if (fstep_status status = fstep_plan(&config_, nullptr, 0, &empty, &error_)) {
            return Error(status);
        }
        size_t total = scratch_bytes(groups) + empty.total;
        const Error result = for_each_spec(groups, [&](const fstep_group_spec &spec) {
            const fstep_status status = fstep_plan(&config_, &spec, 1, &part, &error_);
            const size_t more = spec.count ? part.total - part.fixed : part.total - empty.total;
            if (status == FSTEP_OK && more > SIZE_MAX - total) {
                return fail(FSTEP_SIZE_OVERFLOW, "the arena");
            }
            total += more;
            return status;
        });
        if (result != Error::Ok) {
            return result;
        }
        return total;
    }

    // Once only. Borrows the arena and the parameters' data; their names and shapes are copied.
    ET_NODISCARD Error init(Groups groups, void *arena, size_t size) {
        if (handle_) {
            return Error(fail(FSTEP_FIXED_SETTING, "arena"));
        }
        const auto required = plan(groups);
        if (!required.ok()) {
            return required.error();
        }
        const size_t scratch = scratch_bytes(groups);
        if (!arena && size) {
            return Error(fail(FSTEP_NULL_ARGUMENT, "arena"));
        }
        const Error result =
            size < scratch ? Error::MemoryAllocationFailed
                           : create(groups, static_cast<char *>(arena) + scratch, size - scratch);
        if (result == Error::Ok) {
            place_scratch(count_of(groups), arena, scratch);
        } else if (result == Error::MemoryAllocationFailed) {
            error_ = {FSTEP_ARENA_TOO_SMALL, nullptr, *required, size};
        }
        return result;
    }

    // A parameter without a gradient is left alone. Gradients are never written.
    ET_NODISCARD Error step(const NamedTensors &gradients, fstep_report *report = nullptr) {
        size_t count = 0;
        for (const auto &[name, tensor] : gradients) {
            const fstep_tensor given = describe(name, tensor);
            if (fstep_status status = fstep_check_gradients(handle_, &given, 1, &error_)) {
                return Error(status);
            }
            if (count == capacity_) { // parameters were added through handle()
                return Error(fail(FSTEP_FIXED_SETTING, "the number of gradients"));
            }
            fstep_slot_info slot;
            fstep_inspect_slot(handle_, fstep_find_slot(handle_, given.name), &slot);
            ptrdiff_t *strides = strides_ + count * FSTEP_MAX_RANK;
            std::copy_n(given.strides, given.rank, strides);
            new (&gradients_[count++])
                fstep_tensor{slot.name, given.data, given.dtype, slot.rank, slot.sizes, strides};
        }
        return Error(fstep_step(handle_, gradients_, count, report, &error_));
    }

    // Sets the next step's rate in every group, or in none.
    ET_NODISCARD Error set_lr(double lr) {
        fstep_group *group = handle_ ? fstep_next_group(handle_, nullptr) : nullptr;
        for (fstep_group *each = group; each; each = fstep_next_group(handle_, each)) {
            const fstep_algorithm *algorithm = fstep_get_config(handle_)->algorithm;
            if (fstep_status status =
                    fstep_check_lr(algorithm, fstep_get_hyper(each), lr, &error_)) {
                return Error(status);
            }
        }
        do {
            if (fstep_status status = fstep_set_lr(handle_, group, lr, &error_)) {
                return Error(status);
            }
        } while ((group = fstep_next_group(handle_, group)));
        return Error::Ok;
    }

    // Why the latest call failed. Its subject lasts until the next call.
    const fstep_error &error() const { return error_; }

    // For the rest of firmstep.h, such as checkpoints and threads. Null before `init`.
    fstep_optimizer *handle() const { return handle_; }

  private:
    static_assert(FSTEP_INVALID_STATE == int(Error::InvalidState) &&
                  FSTEP_INVALID_ARGUMENT == int(Error::InvalidArgument) &&
                  FSTEP_MEMORY_ALLOCATION_FAILED == int(Error::MemoryAllocationFailed));

    fstep_status fail(fstep_reason reason, const char *subject) {
        error_ = {reason, subject, 0, 0};
        return fstep_status(reason >> 8);
    }

    // Valid until the next call. A name or rank past the limit stays so, for the core to refuse.
    fstep_tensor describe(std::string_view name, const executorch::aten::Tensor &tensor) {
        const bool holds_null = name.find('\0') != name.npos;
        name_[holds_null ? 0 : name.copy(name_, FSTEP_MAX_NAME + 1)] = '\0';
        const size_t rank = size_t(tensor.dim());
        for (size_t axis = 0; axis < std::min<size_t>(rank, FSTEP_MAX_RANK); ++axis) {
            sizes_[axis] = size_t(tensor.sizes()[axis]);
            byte_strides_[axis] = ptrdiff_t(tensor.strides()[axis]) * ptrdiff_t(sizeof(float));
        }
        const bool is_float = tensor.scalar_type() == executorch::aten::ScalarType::Float;
        const fstep_dtype dtype = is_float ? FSTEP_FLOAT32 : FSTEP_OTHER_DTYPE;
        return {name_, tensor.mutable_data_ptr(), dtype, rank, sizes_, byte_strides_};
    }

    // Each group, empty, and then each of its tensors: one description is in memory at a time.
    template <typename Visit> Error for_each_spec(Groups groups, Visit visit) {
        for (const Group &group : groups) {
            if (fstep_status status = visit({group.hyper, nullptr, 0, nullptr})) {
                return Error(status);
            }
            for (const auto &[name, tensor] : group.parameters) {
                const fstep_tensor parameter = describe(name, tensor);
                if (fstep_status status = visit({group.hyper, &parameter, 1, nullptr})) {
                    return Error(status);
                }
            }
        }
        return Error::Ok;
    }

    Error create(Groups groups, void *arena, size_t size) {
        fstep_optimizer *created = nullptr;
        if (fstep_status status =
                fstep_create(&config_, nullptr, 0, arena, size, &created, &error_)) {
            return Error(status);
        }
        fstep_group *latest = nullptr;
        const Error result = for_each_spec(groups, [&](fstep_group_spec spec) {
            spec.join = spec.count ? latest : nullptr;
            const fstep_status status = fstep_add_groups(created, &spec, 1, &error_);
            latest = spec.count ? latest : fstep_next_group(created, latest);
            return status;
        });
        handle_ = result == Error::Ok ? created : nullptr;
        return result;
    }

    static size_t count_of(Groups groups) {
        size_t count = 0;
        for (const Group &group : groups) {
            count += group.parameters.size();
        }
        return count;
    }

    // The front of the arena holds a step's descriptions of its gradients.
    static size_t scratch_bytes(Groups groups) {
        const size_t each = sizeof(fstep_tensor) + FSTEP_MAX_RANK * sizeof(ptrdiff_t);
        return count_of(groups) * each + alignof(fstep_tensor) - 1;
    }

    void place_scratch(size_t count, void *arena, size_t size) {
        gradients_ = static_cast<fstep_tensor *>(std::align(alignof(fstep_tensor), 0, arena, size));
        strides_ = reinterpret_cast<ptrdiff_t *>(gradients_ + count);
        capacity_ = count;
    }

    fstep_config config_{};
    fstep_error error_{};
    fstep_optimizer *handle_ = nullptr;
    fstep_tensor *gradients_ = nullptr;
    ptrdiff_t *strides_ = nullptr;
    size_t capacity_ = 0;
    char name_[FSTEP_MAX_NAME + 2]{};
    size_t sizes_[FSTEP_MAX_RANK]{};
    ptrdiff_t byte_strides_[FSTEP_MAX_RANK]{};
};

} // namespace firmstep

#endif
