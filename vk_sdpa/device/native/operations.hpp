// The commands that we add to Kompute. Unlike its own, they work on ranges of a Tensor.
#pragma once

#include <kompute/Sequence.hpp>

constexpr auto UNIFORM = vk::DescriptorType::eUniformBuffer;
constexpr auto STORAGE = vk::DescriptorType::eStorageBuffer;

struct Range {
  std::shared_ptr<kp::Tensor> tensor;
  vk::DeviceSize offset, size;

  vk::Buffer buffer() const { return tensor->constructDescriptorBufferInfo().buffer; }
};

struct Command : kp::OpBase {
  void preEval(const vk::CommandBuffer&) override {}
  void postEval(const vk::CommandBuffer&) override {}
};

struct Batch : Command {
  std::vector<std::shared_ptr<Command>> members;

  explicit Batch(std::vector<std::shared_ptr<Command>> members) : members(std::move(members)) {}
  void record(const vk::CommandBuffer& commands) override {
    for (const auto& member : members) member->record(commands);
  }
};

// A pipeline stage mask, and the accesses in those stages.
using Scope = std::pair<uint32_t, uint32_t>;

struct Barrier : Command {
  Scope before, after;

  Barrier(Scope before, Scope after) : before(before), after(after) {}
  void record(const vk::CommandBuffer& commands) override {
    vk::MemoryBarrier memory(vk::AccessFlags(before.second), vk::AccessFlags(after.second));
    commands.pipelineBarrier(vk::PipelineStageFlags(before.first),
                             vk::PipelineStageFlags(after.first), {}, memory, nullptr, nullptr);
  }
};

struct Copy : Command {
  Range source, target;

  Copy(Range source, Range target) : source(source), target(target) {}
  void record(const vk::CommandBuffer& commands) override {
    commands.copyBuffer(source.buffer(), target.buffer(),
                        vk::BufferCopy(source.offset, target.offset, source.size));
  }
};

struct Fill : Command {
  Range target;
  uint32_t word;

  Fill(Range target, uint32_t word) : target(target), word(word) {}
  void record(const vk::CommandBuffer& commands) override {
    commands.fillBuffer(target.buffer(), target.offset, target.size, word);
  }
};

struct SetEvent : Command {
  vk::Event event;

  explicit SetEvent(vk::Event event) : event(event) {}
  void record(const vk::CommandBuffer& commands) override {
    commands.setEvent(event, vk::PipelineStageFlagBits::eAllCommands);
  }
};

// Hands out descriptor sets from a few large pools, since a pool is an allocation in the driver.
// A pool is destroyed with the last of its sets.
class Descriptors {
 public:
  using Pool = std::shared_ptr<vk::UniqueDescriptorPool>;

  std::pair<Pool, vk::DescriptorSet> take(vk::Device device, vk::DescriptorSetLayout layout) {
    if (left == 0) {
      std::vector<vk::DescriptorPoolSize> sizes{{UNIFORM, SETS}, {STORAGE, SETS * MAX_BINDINGS}};
      pool = std::make_shared<vk::UniqueDescriptorPool>(
          device.createDescriptorPoolUnique({{}, SETS, sizes}));
      left = SETS;
    }
    left--;
    return {pool, device.allocateDescriptorSets({**pool, layout})[0]};
  }

 private:
  static constexpr uint32_t SETS = 256, MAX_BINDINGS = 8;
  Pool pool;
  uint32_t left = 0;
};

// Runs an Algorithm's pipeline on a descriptor set of its own, so one pipeline serves any buffers.
// Binding 0 is a uniform buffer, and the others are storage buffers.
struct Dispatch : Command {
  std::shared_ptr<kp::Algorithm> algorithm;
  std::vector<Range> bindings;
  uint32_t groups, push;
  Descriptors::Pool pool;
  vk::DescriptorSet set;

  Dispatch(vk::Device device, Descriptors& descriptors, std::shared_ptr<kp::Algorithm> algorithm,
           std::vector<Range> bindings, uint32_t groups, uint32_t push)
      : algorithm(algorithm), bindings(bindings), groups(groups), push(push) {
    std::tie(pool, set) = descriptors.take(device, algorithm->getDescriptorSetLayout());
    for (uint32_t i = 0; i < bindings.size(); i++) {
      vk::DescriptorBufferInfo range(bindings[i].buffer(), bindings[i].offset, bindings[i].size);
      vk::WriteDescriptorSet write(set, i, 0, 1, i ? STORAGE : UNIFORM, nullptr, &range);
      device.updateDescriptorSets(write, nullptr);
    }
  }
  void record(const vk::CommandBuffer& commands) override {
    constexpr auto compute = vk::PipelineBindPoint::eCompute;
    vk::PipelineLayout layout = algorithm->getPipelineLayout();
    commands.bindPipeline(compute, algorithm->getPipeline());
    commands.bindDescriptorSets(compute, layout, 0, set, nullptr);
    commands.pushConstants(layout, vk::ShaderStageFlagBits::eCompute, 0, sizeof push, &push);
    commands.dispatch(groups, 1, 1);
  }
};
