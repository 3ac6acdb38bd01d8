// What a physical device reports about itself, as plain Python values.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vulkan/vulkan.hpp>

namespace nb = nanobind;

// Every Vulkan feature struct has this shape. Naming them by sType lets Python
// use extensions that are newer than the headers we were built with.
struct FeatureStruct {
  uint32_t type;
  void* next = nullptr;
  VkBool32 flags[16] = {};
};

inline std::vector<bool> features(vk::PhysicalDevice device, uint32_t type) {
  FeatureStruct wanted{type};
  vk::PhysicalDeviceFeatures2 chain({}, &wanted);
  device.getFeatures2(&chain);
  return std::vector<bool>(std::begin(wanted.flags), std::end(wanted.flags));
}

// VkCooperativeMatrixPropertiesKHR, which Debian 12's headers lack.
struct MatrixProperties {
  uint32_t type = 1000506001;
  void* next = nullptr;
  uint32_t m, n, k, a, b, c, result, saturating, scope;
};

inline std::vector<std::vector<uint32_t>> matrix_shapes(vk::Instance instance,
                                                        vk::PhysicalDevice device) {
  using Query = VkResult(VKAPI_PTR*)(VkPhysicalDevice, uint32_t*, MatrixProperties*);
  auto query = reinterpret_cast<Query>(
      instance.getProcAddr("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  uint32_t count = 0;
  if (query) query(device, &count, nullptr);
  std::vector<MatrixProperties> listed(count);
  if (count) query(device, &count, listed.data());
  std::vector<std::vector<uint32_t>> shapes;
  for (const auto& s : listed)
    shapes.push_back({s.m, s.n, s.k, s.a, s.b, s.c, s.result, s.saturating, s.scope});
  return shapes;
}

inline nb::dict describe(vk::PhysicalDevice device) {
  std::vector<std::string> extensions;
  for (const auto& extension : device.enumerateDeviceExtensionProperties())
    extensions.emplace_back(extension.extensionName.data());
  // A struct whose extension is missing keeps its zeros.
  auto query = [&](auto properties, const char* extension = nullptr) {
    vk::PhysicalDeviceProperties2 chain({}, &properties);
    if (!extension || std::count(extensions.begin(), extensions.end(), extension))
      device.getProperties2(&chain);
    return properties;
  };
  auto core = device.getProperties();
  auto subgroup = query(vk::PhysicalDeviceSubgroupProperties());
  auto sizes = query(vk::PhysicalDeviceSubgroupSizeControlPropertiesEXT(),
                     "VK_EXT_subgroup_size_control");
  auto driver = query(vk::PhysicalDeviceDriverPropertiesKHR(), "VK_KHR_driver_properties");
  auto nvidia = query(vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV(), "VK_NV_shader_sm_builtins");
  auto amd = query(vk::PhysicalDeviceShaderCoreProperties2AMD(), "VK_AMD_shader_core_properties2");

  std::vector<std::tuple<uint32_t, uint64_t>> memory_types;
  auto memory = device.getMemoryProperties();
  for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
    memory_types.emplace_back(uint32_t(memory.memoryTypes[i].propertyFlags),
                              memory.memoryHeaps[memory.memoryTypes[i].heapIndex].size);

  std::vector<uint32_t> queue_flags;
  for (const auto& family : device.getQueueFamilyProperties())
    queue_flags.push_back(uint32_t(family.queueFlags));

  nb::dict report;
  report["queueFlags"] = queue_flags;
  report["extensions"] = extensions;
  report["memoryTypes"] = memory_types;
  report["deviceName"] = core.deviceName.data();
  report["deviceType"] = uint32_t(core.deviceType);
  report["vendorID"] = core.vendorID;
  report["deviceID"] = core.deviceID;
  report["apiVersion"] = core.apiVersion;
  report["driverVersion"] = core.driverVersion;
  report["driverName"] = driver.driverName.data();
  report["driverInfo"] = driver.driverInfo.data();
  report["maxComputeSharedMemorySize"] = core.limits.maxComputeSharedMemorySize;
  report["maxComputeWorkGroupInvocations"] = core.limits.maxComputeWorkGroupInvocations;
  report["maxComputeWorkGroupSizeX"] = core.limits.maxComputeWorkGroupSize[0];
  report["maxStorageBufferRange"] = core.limits.maxStorageBufferRange;
  report["maxPerStageDescriptorStorageBuffers"] = core.limits.maxPerStageDescriptorStorageBuffers;
  report["timestampPeriod"] = core.limits.timestampPeriod;
  report["maxMemoryAllocationSize"] =
      query(vk::PhysicalDeviceMaintenance3Properties()).maxMemoryAllocationSize;
  report["subgroupSize"] = subgroup.subgroupSize;
  report["subgroupOperations"] = uint32_t(subgroup.supportedOperations);
  report["maxComputeWorkgroupSubgroups"] = sizes.maxComputeWorkgroupSubgroups;
  report["requiredSubgroupSizeStages"] = uint32_t(sizes.requiredSubgroupSizeStages);
  report["shaderSMCount"] = nvidia.shaderSMCount;
  report["activeComputeUnitCount"] = amd.activeComputeUnitCount;
  return report;
}
