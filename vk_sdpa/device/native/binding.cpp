// Kompute for Python. _kompute.pyi documents it; all policy lives on the Python side.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>

#include <chrono>
#include <kompute/Manager.hpp>
#include <mutex>
#include <utility>

#include "describe.hpp"
#include "operations.hpp"

struct Context {
  kp::Manager manager{kp::Manager::InstanceOnly{}};
  vk::UniquePipelineCache cache;
  // Sequences run one at a time, so they share the fence and the event that tell of their end.
  vk::UniqueFence fence;
  vk::UniqueEvent event;
  std::mutex queue_lock;  // a sequence may die on any thread
  bool has_unfenced_work = false;
  Descriptors descriptors;
  std::shared_ptr<kp::Tensor> placeholder;  // an Algorithm counts its bindings in Tensors

  vk::Device device() const { return *manager.getVkDevice(); }
  vk::PhysicalDevice physical(uint32_t index) const { return manager.listDevices().at(index); }

  void settle() {
    std::lock_guard held(queue_lock);
    if (has_unfenced_work) device().waitIdle();
    has_unfenced_work = false;
  }
};

// Each object keeps the device alive, so Python may drop them in any order.
template <typename T>
struct Owned {
  std::shared_ptr<Context> context;
  std::shared_ptr<T> object;
};
using Manager = std::shared_ptr<Context>;
using Tensor = Owned<kp::Tensor>;
using Algorithm = Owned<kp::Algorithm>;
struct Sequence : Owned<kp::Sequence> {
  std::vector<std::shared_ptr<Command>> pending;
  vk::Event event;  // if it ends by setting that, in place of the fence
  bool is_submitted = false;

  // An event tells that the results are there, but not that the driver is done with the commands.
  ~Sequence() {
    try {
      if (event) context->settle();
    } catch (const vk::SystemError&) {  // a lost device runs nothing
    }
  }

  // Kompute takes a timestamp after each operation, so commands reach it in batches.
  void flush() { object->record(std::make_shared<Batch>(std::exchange(pending, {}))); }
};
using Span = std::tuple<Tensor*, uint64_t, uint64_t>;

static Range range(const Span& span) {
  return {std::get<0>(span)->object, std::get<1>(span), std::get<2>(span)};
}

static void open_device(Context& self, uint32_t index, uint32_t queue_family,
                        const std::vector<std::string>& extensions,
                        const std::map<uint32_t, std::vector<bool>>& features, nb::bytes cache) {
  std::vector<FeatureStruct> chain(features.size());
  void* head = nullptr;
  auto link = chain.begin();
  for (const auto& [type, flags] : features) {
    *link = {type, head};
    std::copy_n(flags.begin(), std::min(flags.size(), std::size(link->flags)), link->flags);
    head = &*link++;
  }
  self.manager.createDevice({queue_family}, index, extensions, head);
  self.cache = self.device().createPipelineCacheUnique({{}, cache.size(), cache.c_str()});
  self.fence = self.device().createFenceUnique({});
  self.placeholder = self.manager.tensor(16, vk::MemoryPropertyFlagBits::eDeviceLocal);
}

static Algorithm compile(Manager self, nb::bytes spirv, const std::vector<uint32_t>& constants,
                         uint32_t bindings, uint32_t subgroup_size, uint32_t flags) {
  std::vector<uint32_t> words(spirv.size() / 4);
  std::memcpy(words.data(), spirv.c_str(), words.size() * 4);
  auto algorithm = self->manager.algorithm();
  algorithm->setPipelineOptions({*self->cache, vk::PipelineCreateFlags(flags), 1, subgroup_size});
  nb::gil_scoped_release unlocked;
  algorithm->rebuild<uint32_t, uint32_t>({bindings, self->placeholder}, words, {}, constants, {0});
  return {self, algorithm};
}

static nb::dict statistics(const Algorithm& self) {
  vk::Device device = self.context->device();
  auto query = reinterpret_cast<PFN_vkGetPipelineExecutableStatisticsKHR>(
      device.getProcAddr("vkGetPipelineExecutableStatisticsKHR"));
  VkPipelineExecutableInfoKHR executable = vk::PipelineExecutableInfoKHR(self.object->getPipeline());
  uint32_t count = 0;
  if (query) query(device, &executable, &count, nullptr);
  std::vector<VkPipelineExecutableStatisticKHR> listed(count, vk::PipelineExecutableStatisticKHR());
  if (count) query(device, &executable, &count, listed.data());
  nb::dict report;
  for (const auto& statistic : listed)
    if (statistic.format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR ||
        statistic.format == VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR)
      report[statistic.name] = statistic.value.i64;
  return report;
}

static void end_with_event(Sequence& self) {
  Context& context = *self.context;
  if (!context.event) context.event = context.device().createEventUnique({});
  self.event = *context.event;
  self.pending.push_back(std::make_shared<SetEvent>(self.event));
  self.object->useNoFence();
}

static void submit(Sequence& self) {
  if (!self.pending.empty()) self.flush();
  std::lock_guard held(self.context->queue_lock);
  if (self.event) {
    self.context->device().resetEvent(self.event);
    self.context->has_unfenced_work = true;
  }
  self.object->evalAsync();
  self.is_submitted = true;
}

static bool await(Sequence& self, uint32_t poll_microseconds) {
  if (!std::exchange(self.is_submitted, false)) return false;
  using Clock = std::chrono::steady_clock;
  auto deadline = Clock::now() + std::chrono::microseconds(poll_microseconds);
  auto is_set = [&] {
    return self.context->device().getEventStatus(self.event) == vk::Result::eEventSet;
  };
  while (Clock::now() < deadline)
    if (self.event ? is_set() : self.object->poll()) return true;
  if (self.event)
    self.context->settle();
  else
    self.object->evalAwait();
  return !self.event || is_set();
}

NB_MODULE(_kompute, module) {
  nb::set_leak_warnings(false);  // the default device lives until the process ends

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const vk::SystemError& error) {
      nb::object raised = nb::module_::import_("vk_sdpa.errors")
                              .attr("from_vulkan")(error.code().value(), error.what());
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });

  nb::class_<Tensor>(module, "Tensor").def("mapped", [](Tensor& self) {
    size_t size = self.object->rawData() ? self.object->memorySize() : 0;
    return nb::ndarray<nb::numpy, uint8_t>(self.object->rawData(), {size}, nb::find(self));
  });

  nb::class_<Algorithm>(module, "Algorithm").def("statistics", &statistics);

  nb::class_<Sequence>(module, "Sequence")
      .def("dispatch",
           [](Sequence& self, Algorithm& algorithm, const std::vector<Span>& spans,
              uint32_t groups, uint32_t push) {
             std::vector<Range> bindings;
             for (const Span& span : spans) bindings.push_back(range(span));
             self.pending.push_back(std::make_shared<Dispatch>(
                 self.context->device(), self.context->descriptors, algorithm.object, bindings,
                 groups, push));
           })
      .def("copy",
           [](Sequence& self, Span source, Span target) {
             self.pending.push_back(std::make_shared<Copy>(range(source), range(target)));
           })
      .def("fill",
           [](Sequence& self, Span target, uint32_t word) {
             self.pending.push_back(std::make_shared<Fill>(range(target), word));
           })
      .def("barrier",
           [](Sequence& self, Scope before, Scope after) {
             self.pending.push_back(std::make_shared<Barrier>(before, after));
           })
      .def("end_with_event", &end_with_event)
      .def("stamp", &Sequence::flush)
      .def("timestamps", [](Sequence& self) { return self.object->getTimestamps(); })
      .def("submit", &submit, nb::call_guard<nb::gil_scoped_release>())
      .def("wait", &await, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Context>(module, "Manager")
      .def(nb::init<>())
      .def("count", [](Context& self) { return self.manager.listDevices().size(); })
      .def("describe", [](Context& self, uint32_t index) { return describe(self.physical(index)); })
      .def("features", [](Context& self, uint32_t index,
                          uint32_t type) { return features(self.physical(index), type); })
      .def("matrix_shapes",
           [](Context& self, uint32_t index) {
             return matrix_shapes(*self.manager.getVkInstance(), self.physical(index));
           })
      .def("open", &open_device)
      .def("pipeline_cache",
           [](Context& self) {
             auto data = self.device().getPipelineCacheData(*self.cache);
             return nb::bytes(data.data(), data.size());
           })
      .def("tensor",
           [](Manager self, uint64_t size, uint32_t flags) {
             self->manager.clear();
             return Tensor{self, self->manager.tensor(size, vk::MemoryPropertyFlags(flags))};
           })
      .def("algorithm", &compile)
      .def("sequence", [](Manager self, uint32_t timestamps) {
        self->manager.clear();
        auto sequence = self->manager.sequence(0, timestamps);
        sequence->setFence(*self->fence);
        return new Sequence{{self, sequence}, {}, {}};
      });
}
