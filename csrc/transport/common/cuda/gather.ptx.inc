// Generated from gather.cu by `make ptx`.
R"ptx(
.version 8.0
.target sm_50
.address_size 64
	// .globl	tx_gather
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9all_hostsE = 1;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_35_bitE = 2;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_37_bitE = 4;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_50_bitE = 8;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_52_bitE = 16;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_53_bitE = 32;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_60_bitE = 64;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_61_bitE = 128;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_62_bitE = 256;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_70_bitE = 512;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_72_bitE = 1024;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_75_bitE = 2048;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_80_bitE = 4096;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_86_bitE = 8192;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_87_bitE = 16384;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_89_bitE = 32768;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail9sm_90_bitE = 65536;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target6detail11all_devicesE = 131070;
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target7is_hostE[8] = {1, 0, 0, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target9is_deviceE[8] = {254, 255, 1, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target10any_targetE[8] = {255, 255, 1, 0, 0, 0, 0, 0};
.global .align 8 .b8 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target9no_targetE[8];
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_35E = 35;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_37E = 37;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_50E = 50;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_52E = 52;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_53E = 53;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_60E = 60;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_61E = 61;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_62E = 62;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_70E = 70;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_72E = 72;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_75E = 75;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_80E = 80;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_86E = 86;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_87E = 87;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_89E = 89;
.global .align 8 .u64 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872nv6target5sm_90E = 90;
.global .align 4 .u32 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872tx6kernel8kThreadsE = 256;
.global .align 4 .u32 _ZN39_INTERNAL_00000000_9_gather_cu_db1410872tx6kernel10kTileBytesE = 16384;
.visible .entry tx_gather(
	.param .align 8 .b8 tx_gather_param_0[24]
)
{
	.reg .pred 	%p<41>;
	.reg .b16 	%rs<7>;
	.reg .b32 	%r<117>;
	.reg .b64 	%rd<210>;
	mov.u64 	%rd186, 0;
	ld.param.v2.u32 	{%r112, %r25}, [tx_gather_param_0+16];
	ld.param.u64 	%rd99, [tx_gather_param_0+8];
	ld.param.u64 	%rd98, [tx_gather_param_0];
	cvta.to.global.u64 	%rd1, %rd98;
	cvta.to.global.u64 	%rd2, %rd99;
	mov.u32 	%r1, %ctaid.x;
	setp.lt.u32 	%p1, %r112, 2;
	@%p1 bra 	$L__BB0_4;
	mov.u32 	%r114, 0;
	mov.u32 	%r113, %r112;
$L__BB0_2:
	shr.u32 	%r27, %r112, 1;
	add.s32 	%r28, %r27, %r114;
	mul.wide.u32 	%rd101, %r28, 48;
	add.s64 	%rd102, %rd1, %rd101;
	ld.global.u32 	%r29, [%rd102+32];
	setp.le.u32 	%p2, %r29, %r1;
	selp.b32 	%r114, %r28, %r114, %p2;
	selp.b32 	%r113, %r113, %r28, %p2;
	sub.s32 	%r112, %r113, %r114;
	setp.gt.u32 	%p3, %r112, 1;
	@%p3 bra 	$L__BB0_2;
	cvt.u64.u32 	%rd186, %r114;
$L__BB0_4:
	mul.lo.s64 	%rd103, %rd186, 48;
	add.s64 	%rd104, %rd1, %rd103;
	ld.global.u64 	%rd5, [%rd104];
	ld.global.u64 	%rd6, [%rd104+8];
	ld.global.u64 	%rd7, [%rd104+16];
	ld.global.v2.u32 	{%r30, %r31}, [%rd104+32];
	ld.global.v2.u32 	{%r34, %r35}, [%rd104+40];
	cvt.u64.u32 	%rd8, %r31;
	sub.s32 	%r36, %r1, %r30;
	mul.wide.u32 	%rd105, %r36, 16384;
	ld.global.u64 	%rd106, [%rd104+24];
	sub.s64 	%rd107, %rd106, %rd105;
	setp.lt.u64 	%p4, %rd107, 16384;
	add.s64 	%rd108, %rd105, 16384;
	selp.b64 	%rd9, %rd106, %rd108, %p4;
	mov.u32 	%r37, %tid.x;
	mul.lo.s32 	%r38, %r35, %r37;
	cvt.u64.u32 	%rd109, %r38;
	add.s64 	%rd187, %rd105, %rd109;
	setp.ge.u64 	%p5, %rd187, %rd9;
	@%p5 bra 	$L__BB0_70;
	setp.eq.s32 	%p6, %r34, 0;
	add.s32 	%r39, %r35, -2;
	shf.l.wrap.b32 	%r12, %r39, %r39, 31;
	add.s32 	%r13, %r34, -1;
	shl.b32 	%r40, %r35, 8;
	cvt.u64.u32 	%rd11, %r40;
	@%p6 bra 	$L__BB0_59;
	shl.b64 	%rd110, %rd8, 4;
	add.s64 	%rd111, %rd2, %rd110;
	add.s64 	%rd12, %rd111, 8;
	setp.eq.s32 	%p7, %r13, 0;
	@%p7 bra 	$L__BB0_47;
	add.s32 	%r14, %r34, -2;
	and.b32  	%r15, %r13, 3;
	sub.s32 	%r16, %r13, %r15;
$L__BB0_8:
	add.s64 	%rd189, %rd187, %rd7;
	setp.lt.u32 	%p8, %r14, 3;
	mov.u64 	%rd206, 0;
	mov.u32 	%r115, %r13;
	mov.u32 	%r116, %r16;
	@%p8 bra 	$L__BB0_22;
$L__BB0_9:
	cvt.u64.u32 	%rd17, %r115;
	add.s64 	%rd115, %rd17, %rd8;
	shl.b64 	%rd116, %rd115, 4;
	add.s64 	%rd18, %rd2, %rd116;
	ld.global.u64 	%rd19, [%rd18];
	or.b64  	%rd117, %rd189, %rd19;
	and.b64  	%rd118, %rd117, -4294967296;
	setp.eq.s64 	%p9, %rd118, 0;
	@%p9 bra 	$L__BB0_11;
	div.u64 	%rd190, %rd189, %rd19;
	mul.lo.s64 	%rd119, %rd190, %rd19;
	sub.s64 	%rd191, %rd189, %rd119;
	bra.uni 	$L__BB0_12;
$L__BB0_11:
	cvt.u32.u64 	%r41, %rd19;
	cvt.u32.u64 	%r42, %rd189;
	div.u32 	%r43, %r42, %r41;
	mul.lo.s32 	%r44, %r43, %r41;
	sub.s32 	%r45, %r42, %r44;
	cvt.u64.u32 	%rd190, %r43;
	cvt.u64.u32 	%rd191, %r45;
$L__BB0_12:
	ld.global.u64 	%rd120, [%rd18+8];
	mul.lo.s64 	%rd121, %rd120, %rd191;
	add.s64 	%rd26, %rd121, %rd206;
	cvt.u32.u64 	%r46, %rd17;
	add.s32 	%r47, %r46, -1;
	cvt.u64.u32 	%rd122, %r47;
	add.s64 	%rd123, %rd122, %rd8;
	shl.b64 	%rd124, %rd123, 4;
	add.s64 	%rd27, %rd2, %rd124;
	ld.global.u64 	%rd28, [%rd27];
	or.b64  	%rd125, %rd190, %rd28;
	and.b64  	%rd126, %rd125, -4294967296;
	setp.eq.s64 	%p10, %rd126, 0;
	@%p10 bra 	$L__BB0_14;
	div.u64 	%rd192, %rd190, %rd28;
	mul.lo.s64 	%rd127, %rd192, %rd28;
	sub.s64 	%rd193, %rd190, %rd127;
	bra.uni 	$L__BB0_15;
$L__BB0_14:
	cvt.u32.u64 	%r48, %rd28;
	cvt.u32.u64 	%r49, %rd190;
	div.u32 	%r50, %r49, %r48;
	mul.lo.s32 	%r51, %r50, %r48;
	sub.s32 	%r52, %r49, %r51;
	cvt.u64.u32 	%rd192, %r50;
	cvt.u64.u32 	%rd193, %r52;
$L__BB0_15:
	ld.global.u64 	%rd128, [%rd27+8];
	mul.lo.s64 	%rd129, %rd128, %rd193;
	add.s64 	%rd35, %rd129, %rd26;
	add.s32 	%r54, %r46, -2;
	cvt.u64.u32 	%rd130, %r54;
	add.s64 	%rd131, %rd130, %rd8;
	shl.b64 	%rd132, %rd131, 4;
	add.s64 	%rd36, %rd2, %rd132;
	ld.global.u64 	%rd37, [%rd36];
	or.b64  	%rd133, %rd192, %rd37;
	and.b64  	%rd134, %rd133, -4294967296;
	setp.eq.s64 	%p11, %rd134, 0;
	@%p11 bra 	$L__BB0_17;
	div.u64 	%rd194, %rd192, %rd37;
	mul.lo.s64 	%rd135, %rd194, %rd37;
	sub.s64 	%rd195, %rd192, %rd135;
	bra.uni 	$L__BB0_18;
$L__BB0_17:
	cvt.u32.u64 	%r55, %rd37;
	cvt.u32.u64 	%r56, %rd192;
	div.u32 	%r57, %r56, %r55;
	mul.lo.s32 	%r58, %r57, %r55;
	sub.s32 	%r59, %r56, %r58;
	cvt.u64.u32 	%rd194, %r57;
	cvt.u64.u32 	%rd195, %r59;
$L__BB0_18:
	ld.global.u64 	%rd136, [%rd36+8];
	mul.lo.s64 	%rd137, %rd136, %rd195;
	add.s64 	%rd44, %rd137, %rd35;
	add.s32 	%r61, %r46, -3;
	cvt.u64.u32 	%rd138, %r61;
	add.s64 	%rd139, %rd138, %rd8;
	shl.b64 	%rd140, %rd139, 4;
	add.s64 	%rd45, %rd2, %rd140;
	ld.global.u64 	%rd46, [%rd45];
	or.b64  	%rd141, %rd194, %rd46;
	and.b64  	%rd142, %rd141, -4294967296;
	setp.eq.s64 	%p12, %rd142, 0;
	@%p12 bra 	$L__BB0_20;
	div.u64 	%rd189, %rd194, %rd46;
	mul.lo.s64 	%rd143, %rd189, %rd46;
	sub.s64 	%rd197, %rd194, %rd143;
	bra.uni 	$L__BB0_21;
$L__BB0_20:
	cvt.u32.u64 	%r62, %rd46;
	cvt.u32.u64 	%r63, %rd194;
	div.u32 	%r64, %r63, %r62;
	mul.lo.s32 	%r65, %r64, %r62;
	sub.s32 	%r66, %r63, %r65;
	cvt.u64.u32 	%rd189, %r64;
	cvt.u64.u32 	%rd197, %r66;
$L__BB0_21:
	ld.global.u64 	%rd144, [%rd45+8];
	mul.lo.s64 	%rd145, %rd144, %rd197;
	add.s64 	%rd206, %rd145, %rd44;
	add.s32 	%r115, %r46, -4;
	add.s32 	%r116, %r116, -4;
	setp.ne.s32 	%p13, %r116, 0;
	@%p13 bra 	$L__BB0_9;
$L__BB0_22:
	setp.eq.s32 	%p14, %r15, 0;
	@%p14 bra 	$L__BB0_35;
	cvt.u64.u32 	%rd146, %r115;
	add.s64 	%rd147, %rd146, %rd8;
	shl.b64 	%rd148, %rd147, 4;
	add.s64 	%rd58, %rd2, %rd148;
	ld.global.u64 	%rd59, [%rd58];
	or.b64  	%rd149, %rd189, %rd59;
	and.b64  	%rd150, %rd149, -4294967296;
	setp.eq.s64 	%p15, %rd150, 0;
	@%p15 bra 	$L__BB0_25;
	div.u64 	%rd60, %rd189, %rd59;
	mul.lo.s64 	%rd151, %rd60, %rd59;
	sub.s64 	%rd201, %rd189, %rd151;
	mov.u64 	%rd189, %rd60;
	bra.uni 	$L__BB0_26;
$L__BB0_25:
	cvt.u32.u64 	%r68, %rd59;
	cvt.u32.u64 	%r69, %rd189;
	div.u32 	%r70, %r69, %r68;
	mul.lo.s32 	%r71, %r70, %r68;
	sub.s32 	%r72, %r69, %r71;
	cvt.u64.u32 	%rd189, %r70;
	cvt.u64.u32 	%rd201, %r72;
$L__BB0_26:
	ld.global.u64 	%rd152, [%rd58+8];
	mul.lo.s64 	%rd153, %rd152, %rd201;
	add.s64 	%rd206, %rd153, %rd206;
	setp.eq.s32 	%p16, %r15, 1;
	@%p16 bra 	$L__BB0_35;
	add.s32 	%r73, %r115, -1;
	cvt.u64.u32 	%rd154, %r73;
	add.s64 	%rd155, %rd154, %rd8;
	shl.b64 	%rd156, %rd155, 4;
	add.s64 	%rd67, %rd2, %rd156;
	ld.global.u64 	%rd68, [%rd67];
	or.b64  	%rd157, %rd189, %rd68;
	and.b64  	%rd158, %rd157, -4294967296;
	setp.eq.s64 	%p17, %rd158, 0;
	@%p17 bra 	$L__BB0_29;
	div.u64 	%rd69, %rd189, %rd68;
	mul.lo.s64 	%rd159, %rd69, %rd68;
	sub.s64 	%rd203, %rd189, %rd159;
	mov.u64 	%rd189, %rd69;
	bra.uni 	$L__BB0_30;
$L__BB0_29:
	cvt.u32.u64 	%r74, %rd68;
	cvt.u32.u64 	%r75, %rd189;
	div.u32 	%r76, %r75, %r74;
	mul.lo.s32 	%r77, %r76, %r74;
	sub.s32 	%r78, %r75, %r77;
	cvt.u64.u32 	%rd189, %r76;
	cvt.u64.u32 	%rd203, %r78;
$L__BB0_30:
	ld.global.u64 	%rd160, [%rd67+8];
	mul.lo.s64 	%rd161, %rd160, %rd203;
	add.s64 	%rd206, %rd161, %rd206;
	setp.eq.s32 	%p18, %r15, 2;
	@%p18 bra 	$L__BB0_35;
	add.s32 	%r79, %r115, -2;
	cvt.u64.u32 	%rd162, %r79;
	add.s64 	%rd163, %rd162, %rd8;
	shl.b64 	%rd164, %rd163, 4;
	add.s64 	%rd76, %rd2, %rd164;
	ld.global.u64 	%rd77, [%rd76];
	or.b64  	%rd165, %rd189, %rd77;
	and.b64  	%rd166, %rd165, -4294967296;
	setp.eq.s64 	%p19, %rd166, 0;
	@%p19 bra 	$L__BB0_33;
	div.u64 	%rd78, %rd189, %rd77;
	mul.lo.s64 	%rd167, %rd78, %rd77;
	sub.s64 	%rd205, %rd189, %rd167;
	mov.u64 	%rd189, %rd78;
	bra.uni 	$L__BB0_34;
$L__BB0_33:
	cvt.u32.u64 	%r80, %rd77;
	cvt.u32.u64 	%r81, %rd189;
	div.u32 	%r82, %r81, %r80;
	mul.lo.s32 	%r83, %r82, %r80;
	sub.s32 	%r84, %r81, %r83;
	cvt.u64.u32 	%rd189, %r82;
	cvt.u64.u32 	%rd205, %r84;
$L__BB0_34:
	ld.global.u64 	%rd168, [%rd76+8];
	mul.lo.s64 	%rd169, %rd168, %rd205;
	add.s64 	%rd206, %rd169, %rd206;
$L__BB0_35:
	ld.global.u64 	%rd170, [%rd12];
	mul.lo.s64 	%rd171, %rd170, %rd189;
	add.s64 	%rd172, %rd171, %rd206;
	add.s64 	%rd173, %rd172, %rd5;
	add.s64 	%rd174, %rd187, %rd6;
	setp.eq.s32 	%p20, %r25, 0;
	selp.b64 	%rd87, %rd173, %rd174, %p20;
	selp.b64 	%rd88, %rd174, %rd173, %p20;
	setp.gt.s32 	%p21, %r12, 2;
	@%p21 bra 	$L__BB0_38;
	setp.eq.s32 	%p24, %r12, 0;
	@%p24 bra 	$L__BB0_40;
	setp.eq.s32 	%p25, %r12, 1;
	@%p25 bra 	$L__BB0_41;
	bra.uni 	$L__BB0_44;
$L__BB0_41:
	ld.u32 	%r85, [%rd87];
	st.u32 	[%rd88], %r85;
	bra.uni 	$L__BB0_45;
$L__BB0_38:
	setp.eq.s32 	%p22, %r12, 3;
	@%p22 bra 	$L__BB0_42;
	setp.eq.s32 	%p23, %r12, 7;
	@%p23 bra 	$L__BB0_43;
	bra.uni 	$L__BB0_44;
$L__BB0_43:
	ld.v4.u32 	{%r86, %r87, %r88, %r89}, [%rd87];
	st.v4.u32 	[%rd88], {%r86, %r87, %r88, %r89};
	bra.uni 	$L__BB0_45;
$L__BB0_40:
	ld.u16 	%rs1, [%rd87];
	st.u16 	[%rd88], %rs1;
	bra.uni 	$L__BB0_45;
$L__BB0_42:
	ld.u64 	%rd175, [%rd87];
	st.u64 	[%rd88], %rd175;
	bra.uni 	$L__BB0_45;
$L__BB0_44:
	ld.u8 	%rs2, [%rd87];
	st.u8 	[%rd88], %rs2;
$L__BB0_45:
	add.s64 	%rd187, %rd187, %rd11;
	setp.lt.u64 	%p26, %rd187, %rd9;
	@%p26 bra 	$L__BB0_8;
	bra.uni 	$L__BB0_70;
$L__BB0_59:
	add.s64 	%rd182, %rd187, %rd7;
	add.s64 	%rd183, %rd182, %rd5;
	add.s64 	%rd184, %rd187, %rd6;
	setp.eq.s32 	%p34, %r25, 0;
	selp.b64 	%rd95, %rd183, %rd184, %p34;
	selp.b64 	%rd96, %rd184, %rd183, %p34;
	setp.gt.s32 	%p35, %r12, 2;
	@%p35 bra 	$L__BB0_62;
	setp.eq.s32 	%p38, %r12, 0;
	@%p38 bra 	$L__BB0_64;
	setp.eq.s32 	%p39, %r12, 1;
	@%p39 bra 	$L__BB0_65;
	bra.uni 	$L__BB0_68;
$L__BB0_65:
	ld.u32 	%r103, [%rd95];
	st.u32 	[%rd96], %r103;
	bra.uni 	$L__BB0_69;
$L__BB0_62:
	setp.eq.s32 	%p36, %r12, 3;
	@%p36 bra 	$L__BB0_66;
	setp.eq.s32 	%p37, %r12, 7;
	@%p37 bra 	$L__BB0_67;
	bra.uni 	$L__BB0_68;
$L__BB0_67:
	ld.v4.u32 	{%r104, %r105, %r106, %r107}, [%rd95];
	st.v4.u32 	[%rd96], {%r104, %r105, %r106, %r107};
	bra.uni 	$L__BB0_69;
$L__BB0_64:
	ld.u16 	%rs5, [%rd95];
	st.u16 	[%rd96], %rs5;
	bra.uni 	$L__BB0_69;
$L__BB0_66:
	ld.u64 	%rd185, [%rd95];
	st.u64 	[%rd96], %rd185;
	bra.uni 	$L__BB0_69;
$L__BB0_68:
	ld.u8 	%rs6, [%rd95];
	st.u8 	[%rd96], %rs6;
$L__BB0_69:
	add.s64 	%rd187, %rd187, %rd11;
	setp.lt.u64 	%p40, %rd187, %rd9;
	@%p40 bra 	$L__BB0_59;
	bra.uni 	$L__BB0_70;
$L__BB0_47:
	ld.global.u64 	%rd176, [%rd12];
	add.s64 	%rd177, %rd187, %rd7;
	mul.lo.s64 	%rd178, %rd176, %rd177;
	add.s64 	%rd179, %rd178, %rd5;
	add.s64 	%rd180, %rd187, %rd6;
	setp.eq.s32 	%p27, %r25, 0;
	selp.b64 	%rd91, %rd179, %rd180, %p27;
	selp.b64 	%rd92, %rd180, %rd179, %p27;
	setp.gt.s32 	%p28, %r12, 2;
	@%p28 bra 	$L__BB0_50;
	setp.eq.s32 	%p31, %r12, 0;
	@%p31 bra 	$L__BB0_52;
	setp.eq.s32 	%p32, %r12, 1;
	@%p32 bra 	$L__BB0_53;
	bra.uni 	$L__BB0_56;
$L__BB0_53:
	ld.u32 	%r94, [%rd91];
	st.u32 	[%rd92], %r94;
	bra.uni 	$L__BB0_57;
$L__BB0_50:
	setp.eq.s32 	%p29, %r12, 3;
	@%p29 bra 	$L__BB0_54;
	setp.eq.s32 	%p30, %r12, 7;
	@%p30 bra 	$L__BB0_55;
	bra.uni 	$L__BB0_56;
$L__BB0_55:
	ld.v4.u32 	{%r95, %r96, %r97, %r98}, [%rd91];
	st.v4.u32 	[%rd92], {%r95, %r96, %r97, %r98};
	bra.uni 	$L__BB0_57;
$L__BB0_52:
	ld.u16 	%rs3, [%rd91];
	st.u16 	[%rd92], %rs3;
	bra.uni 	$L__BB0_57;
$L__BB0_54:
	ld.u64 	%rd181, [%rd91];
	st.u64 	[%rd92], %rd181;
	bra.uni 	$L__BB0_57;
$L__BB0_56:
	ld.u8 	%rs4, [%rd91];
	st.u8 	[%rd92], %rs4;
$L__BB0_57:
	add.s64 	%rd187, %rd187, %rd11;
	setp.lt.u64 	%p33, %rd187, %rd9;
	@%p33 bra 	$L__BB0_47;
$L__BB0_70:
	ret;
}
)ptx"
