# Vivado derives both clocks from pl_clk0, through the MMCM.
set core_clock [get_clocks -of_objects [get_pins system_i/clocks/core_clk]]
set axi_clock [get_clocks -of_objects [get_pins system_i/clocks/axi_clk]]

set fast_ns [expr {min([get_property PERIOD $core_clock], [get_property PERIOD $axi_clock])}]

# Most paths between the clocks carry what has long been still: a FIFO's data behind its Gray
# pointer, or a register that one side writes only while the other does not look.
set static_ns [expr {$::static_clocks * $fast_ns}]
set_max_delay -datapath_only -from $core_clock -to $axi_clock $static_ns
set_max_delay -datapath_only -from $axi_clock -to $core_clock $static_ns

# The bits of a Gray pointer must arrive within a period of each other. Cells outrank clocks, so
# this overrides the lines above.
set is_synchroniser {ASYNC_REG == 1 && NAME =~ system_i/npu/*}
set core_synchronisers [filter [all_registers -clock $core_clock] $is_synchroniser]
set axi_synchronisers [filter [all_registers -clock $axi_clock] $is_synchroniser]
set_max_delay -datapath_only -from $core_clock -to $axi_synchronisers $fast_ns
set_max_delay -datapath_only -from $axi_clock -to $core_synchronisers $fast_ns

set_property PACKAGE_PIN A12 [get_ports {fan_en_b[0]}]
set_property IOSTANDARD LVCMOS33 [get_ports {fan_en_b[0]}]
set_false_path -to [get_ports {fan_en_b[0]}]

set_property BITSTREAM.CONFIG.OVERTEMPSHUTDOWN ENABLE [current_design]
