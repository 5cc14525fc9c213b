# The block design `system`: the Zynq's processing system, the clocks, and the NPU between them.

proc add_ip {name type properties} {
    set cell [create_bd_cell -type ip -vlnv xilinx.com:ip:$type $name]
    configure $cell $properties
    return $cell
}

# One property at a time, because some exist only once an earlier one is set.
proc configure {cell properties} {
    dict for {property value} $properties {
        set_property CONFIG.$property $value $cell
    }
}

proc wire {source args} {
    foreach sink $args {
        connect_bd_net [get_bd_pins $source] [get_bd_pins $sink]
    }
}

proc bus {master slave} {
    connect_bd_intf_net [get_bd_intf_pins $master] [get_bd_intf_pins $slave]
}

proc map {master segment offset size} {
    assign_bd_address -offset $offset -range $size -force \
        -target_address_space [get_bd_addr_spaces $master] [get_bd_addr_segs $segment]
}

proc create_system {core_mhz} {
    create_bd_design system

    set ps [add_ip ps zynq_ultra_ps_e {}]
    apply_bd_automation -rule xilinx.com:bd_rule:zynq_ultra_ps_e -config {apply_board_preset 1} $ps
    configure $ps [list \
        PSU__FPGA_PL0_ENABLE 1 \
        PSU__CRL_APB__PL0_REF_CTRL__FREQMHZ $::reference_mhz \
        PSU__USE__M_AXI_GP0 0 \
        PSU__USE__M_AXI_GP1 0 \
        PSU__USE__M_AXI_GP2 1 \
        PSU__MAXIGP2__DATA_WIDTH 32 \
        PSU__USE__IRQ0 1 \
        PSU__TTC0__WAVEOUT__ENABLE 1 \
        PSU__TTC0__WAVEOUT__IO EMIO]
    create_bd_cell -type module -reference npu_wrapper npu

    add_ip clocks clk_wiz [list \
        PRIM_SOURCE Global_buffer \
        PRIMITIVE MMCM \
        RESET_TYPE ACTIVE_LOW \
        RESET_PORT resetn \
        CLKOUT2_USED true \
        CLK_OUT1_PORT core_clk \
        CLK_OUT2_PORT axi_clk \
        CLKOUT1_REQUESTED_OUT_FREQ $core_mhz \
        CLKOUT2_REQUESTED_OUT_FREQ $::axi_mhz]
    add_ip reset proc_sys_reset {}
    wire ps/pl_clk0 clocks/clk_in1
    wire ps/pl_resetn0 clocks/resetn reset/ext_reset_in
    wire clocks/locked reset/dcm_locked
    wire clocks/core_clk npu/core_clk
    wire clocks/axi_clk npu/aclk reset/slowest_sync_clk ps/maxihpm0_lpd_aclk
    wire reset/peripheral_aresetn npu/aresetn

    add_ip control smartconnect {NUM_SI 1 NUM_MI 1}
    wire clocks/axi_clk control/aclk
    wire reset/interconnect_aresetn control/aresetn
    bus ps/M_AXI_HPM0_LPD control/S00_AXI
    bus control/M00_AXI npu/s_axi
    map ps/Data npu/s_axi/reg0 $::register_base $::register_bytes
    wire npu/irq ps/pl_ps_irq0

    set master 0
    foreach hp $::hp_ports {
        set gp [expr {$hp + 2}]
        configure $ps [list PSU__USE__S_AXI_GP$gp 1 PSU__SAXIGP${gp}__DATA_WIDTH 128]
        wire clocks/axi_clk ps/saxihp${hp}_fpd_aclk
        bus npu/m${master}_axi ps/S_AXI_HP${hp}_FPD
        dict for {window base} $::ddr_windows {
            map npu/m${master}_axi ps/SAXIGP$gp/HP${hp}_DDR_$window $base $::ddr_window_bytes
        }
        incr master
    }

    create_bd_cell -type module -reference fan fan
    wire ps/emio_ttc0_wave_o fan/waves
    connect_bd_net [get_bd_pins fan/enable] [create_bd_port -dir O -from 0 -to 0 fan_en_b]

    validate_bd_design
    save_bd_design
}
