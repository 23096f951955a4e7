<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3" allowed_cpuset="0x3" allowed_nodeset="0x3">
    <object type="Package" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
      <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[d0-da]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[d1-d1]" pci_busid="0000:d0:01.0" pci_type="0604 [1000:c010] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:d1:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
            <object type="OSDev" name="on_node_0" osdev_type="3"/>
          </object>
        </object>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[d8-da]" pci_busid="0000:d0:02.0" pci_type="0604 [1000:c010] [0000:0000] 00">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[d9-d9]" pci_busid="0000:d8:00.0" pci_type="0604 [1000:c010] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:d9:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
              <object type="OSDev" name="by_gpu_0" osdev_type="3"/>
            </object>
          </object>
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[da-da]" pci_busid="0000:d8:01.0" pci_type="0604 [1000:c010] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:da:00.0" pci_type="0302 [10de:2330] [0000:0000] a1"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
      <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[db-dc]">
        <object type="PCIDev" pci_busid="0000:db:00.0" pci_type="0302 [10de:2330] [0000:0000] a1"/>
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[dc-dc]" pci_busid="0000:db:01.0" pci_type="0604 [1000:c010] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:dc:00.0" pci_type="0207 [15b3:1021] [0000:0000] 00">
            <object type="OSDev" name="on_node_1" osdev_type="3"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
